# FLUX.1 dev (gated, and not for commercial use)
name: flux1-dev-onnx
license: other
license_name: flux-1-dev-non-commercial-license
license_link: https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md
source:
  repo: black-forest-labs/FLUX.1-dev
  revision: 3de623fc3c33e44ffbe2bad470d0f45bccf2eb21
sampling: {steps: 28, guidance: 3.5}
variants:
  int4-cpu: {precision: fp32, weights: int4, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  int4-cuda: {precision: fp16, weights: int4, target: cuda}
  int4-directml: {precision: fp16, weights: int4, target: directml}
  int4-openvino-ir: {precision: fp16, weights: int4, target: openvino, format: openvino}
