# FLUX.1 schnell (gated)
name: flux1-schnell-onnx
license: apache-2.0
source:
  repo: black-forest-labs/FLUX.1-schnell
  revision: 741f7c3ce8b383c54771c7003378a50191e9efe9
sampling: {steps: 4, guidance: 0}
variants:
  int4-cpu: {precision: fp32, weights: int4, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  int4-cuda: {precision: fp16, weights: int4, target: cuda}
  int4-directml: {precision: fp16, weights: int4, target: directml}
  int4-openvino-ir: {precision: fp16, weights: int4, target: openvino, format: openvino}
