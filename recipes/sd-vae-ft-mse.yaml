# The fine-tuned VAE for Stable Diffusion 1 and 2
name: sd-vae-ft-mse-onnx
license: mit
source:
  repo: stabilityai/sd-vae-ft-mse
  revision: 31f26fdeee1355a5c34592e401dd41e45d25a493
samples:
  - size: 256x256
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
  fp16-generic: {precision: fp16, target: generic}
# The DirectML builds of 2022 stop at opset 15.
matrix:
  precision: fp16
  target: directml
  opset: [14, 15]
