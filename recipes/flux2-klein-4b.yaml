# FLUX.2 klein 4B
name: flux2-klein-4b-onnx
license: apache-2.0
source:
  repo: black-forest-labs/FLUX.2-klein-4B
  revision: e7b7dc27f91deacad38e78976d1f2b499d76a294
sampling: {steps: 4, guidance: 1}
variants:
  int4-cpu: {precision: fp32, weights: int4, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  int4-cuda: {precision: fp16, weights: int4, target: cuda}
  int4-directml: {precision: fp16, weights: int4, target: directml}
  int4-openvino-ir: {precision: fp16, weights: int4, target: openvino, format: openvino}
