# Stable Diffusion 1.4, from the original checkpoint file
name: sd14-pruned-onnx
license: creativeml-openrail-m
source:
  repo: CompVis/stable-diffusion-v-1-4-original
  file: sd-v1-4.ckpt
  sha256: fe4efff1e174c627256e44ec2991ba279b3816e364b49f9be2abc0b3ff3f8556
  family: sd14
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
