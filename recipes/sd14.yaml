# Stable Diffusion 1.4
name: sd14-onnx
license: creativeml-openrail-m
source:
  repo: CompVis/stable-diffusion-v1-4
  revision: 133a221b8aa7292a167afc5127cb63fb5005638b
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
