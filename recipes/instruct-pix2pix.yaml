# InstructPix2Pix, which edits a picture as its prompt instructs
name: instruct-pix2pix-onnx
license: creativeml-openrail-m
source:
  repo: timbrooks/instruct-pix2pix
  revision: 31519b5cb02a7fd89b906d88731cd4d6a7bbf88d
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
