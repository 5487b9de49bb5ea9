# Stable Diffusion 1.5 inpainting
name: sd15-inpaint-onnx
license: creativeml-openrail-m
source:
  repo: stable-diffusion-v1-5/stable-diffusion-inpainting
  revision: 8a4288a76071f7280aedbdb3253bdb9e9d5d84bb
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
  fp16-directml-512: {precision: fp16, target: directml, size: 512x512, batch: 1}
  fp16-openvino-ir: {precision: fp16, target: openvino, format: openvino}
  fp16-generic: {precision: fp16, target: generic}
# The DirectML builds of 2022 stop at opset 15.
matrix:
  precision: fp16
  target: directml
  opset: [14, 15]
