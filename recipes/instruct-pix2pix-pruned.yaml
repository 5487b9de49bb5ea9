# InstructPix2Pix, from the original checkpoint file
name: instruct-pix2pix-pruned-onnx
license: creativeml-openrail-m
source:
  repo: timbrooks/instruct-pix2pix
  revision: 31519b5cb02a7fd89b906d88731cd4d6a7bbf88d
  file: instruct-pix2pix-00-22000.safetensors
  sha256: fbc31a67aab29ad38eef622a252d3fa4b0a81d4a4dc65da416cf45b13aa67688
  family: instruct-pix2pix
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
