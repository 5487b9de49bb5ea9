# Stable Diffusion 1.5: the EMA weights of the full checkpoint file
name: sd15-pruned-ema-onnx
license: creativeml-openrail-m
source:
  repo: stable-diffusion-v1-5/stable-diffusion-v1-5
  revision: 451f4fe16113bff5a5d2269ed5ad43b0592e9a14
  file: v1-5-pruned.safetensors
  sha256: 1a189f0be69d6106a48548e7626207dddd7042a418dbf372cefd05e0cdba61b6
  family: sd15
  ema: true
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
