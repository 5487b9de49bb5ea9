# Stable Diffusion 1.5 inpainting, from the original checkpoint file
name: sd15-inpaint-pruned-onnx
license: creativeml-openrail-m
source:
  repo: stable-diffusion-v1-5/stable-diffusion-inpainting
  revision: 8a4288a76071f7280aedbdb3253bdb9e9d5d84bb
  file: sd-v1-5-inpainting.ckpt
  sha256: c6bbc15e3224e6973459ba78de4998b80b50112b0ae5b5c67113d56b4e366b19
  family: sd15-inpaint
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
