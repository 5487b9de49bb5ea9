# Z-Image Turbo
name: z-image-turbo-onnx
license: apache-2.0
source:
  repo: Tongyi-MAI/Z-Image-Turbo
  revision: f332072aa78be7aecdf3ee76d5c247082da564a6
sampling: {steps: 8, guidance: 0}
variants:
  int4-cpu: {precision: fp32, weights: int4, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  int4-cuda: {precision: fp16, weights: int4, target: cuda}
  int4-directml: {precision: fp16, weights: int4, target: directml}
  int4-openvino-ir: {precision: fp16, weights: int4, target: openvino, format: openvino}
