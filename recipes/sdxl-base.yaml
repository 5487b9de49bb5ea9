# Stable Diffusion XL 1.0
name: sdxl-base-onnx
license: openrail++
source:
  repo: stabilityai/stable-diffusion-xl-base-1.0
  revision: 462165984030d82259a11f4367a4eed129e94a7b
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
  fp16-directml-1024: {precision: fp16, target: directml, size: 1024x1024, batch: 1}
  fp16-openvino-ir: {precision: fp16, target: openvino, format: openvino}
  fp16-generic: {precision: fp16, target: generic}
# The DirectML builds of 2022 stop at opset 15.
matrix:
  precision: fp16
  target: directml
  opset: [14, 15]
