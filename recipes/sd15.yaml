# Stable Diffusion 1.5
name: sd15-onnx
license: creativeml-openrail-m
source:
  repo: stable-diffusion-v1-5/stable-diffusion-v1-5
  revision: 451f4fe16113bff5a5d2269ed5ad43b0592e9a14
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
  fp16-directml-512: {precision: fp16, target: directml, size: 512x512, batch: 1}
  fp16-openvino-ir: {precision: fp16, target: openvino, format: openvino}
  fp16-generic: {precision: fp16, target: generic}
  int8-cpu: {precision: int8, target: cpu}
  fp16-migraphx: {precision: fp16, target: migraphx}
  fp16-tensorrt: {precision: fp16, target: tensorrt}
  fp16-tensorrt-rtx: {precision: fp16, target: tensorrt-rtx}
  fp16-windowsml: {precision: fp16, target: windowsml}
  fp16-webgpu: {precision: fp16, target: webgpu}
  fp32-webgpu: {precision: fp32, target: webgpu}
  fp16-coreml-512: {precision: fp16, target: coreml, size: 512x512, batch: 1}
# The DirectML builds of 2022 stop at opset 15.
matrix:
  precision: [fp32, fp16]
  target: directml
  opset: [14, 15]
