# SDXL's VAE. Its fp16 variants are rescaled exactly, so they never give black pictures
name: sdxl-vae-onnx
license: mit
source:
  repo: stabilityai/sdxl-vae
  revision: 6f5909a7e596173e25d4e97b07fd19cdf9611c76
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
