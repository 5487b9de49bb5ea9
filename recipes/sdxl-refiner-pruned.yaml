# Stable Diffusion XL refiner 1.0, from the original checkpoint file
name: sdxl-refiner-pruned-onnx
license: openrail++
source:
  repo: stabilityai/stable-diffusion-xl-refiner-1.0
  revision: 5d4cfe854c9a9a87939ff3653551c2b3c99a4356
  file: sd_xl_refiner_1.0.safetensors
  sha256: 7440042bbdc8a24813002c09b6b69b64dc90fded4472613437b7f55f9b7d9c5f
  family: sdxl-refiner
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
