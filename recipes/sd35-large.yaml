# Stable Diffusion 3.5 large (gated)
name: sd35-large-onnx
license: other
license_name: stabilityai-ai-community
license_link: https://huggingface.co/stabilityai/stable-diffusion-3.5-large/blob/main/LICENSE.md
source:
  repo: stabilityai/stable-diffusion-3.5-large
  revision: ceddf0a7fdf2064ea28e2213e3b84e4afa170a0f
sampling: {steps: 28, guidance: 3.5}
variants:
  int4-cpu: {precision: fp32, weights: int4, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  int4-cuda: {precision: fp16, weights: int4, target: cuda}
  int4-directml: {precision: fp16, weights: int4, target: directml}
  int4-openvino-ir: {precision: fp16, weights: int4, target: openvino, format: openvino}
