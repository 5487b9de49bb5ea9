# Stable Diffusion 1.5, from the checkpoint file that holds only the EMA weights
name: sd15-pruned-emaonly-onnx
license: creativeml-openrail-m
source:
  repo: stable-diffusion-v1-5/stable-diffusion-v1-5
  revision: 451f4fe16113bff5a5d2269ed5ad43b0592e9a14
  file: v1-5-pruned-emaonly.safetensors
  sha256: 6ce0161689b3853acaa03779ec93eafe75a02f4ced659bee03f50797806fa2fa
  family: sd15
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
