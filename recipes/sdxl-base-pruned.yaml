# Stable Diffusion XL 1.0, from the original checkpoint file
name: sdxl-base-pruned-onnx
license: openrail++
source:
  repo: stabilityai/stable-diffusion-xl-base-1.0
  revision: 462165984030d82259a11f4367a4eed129e94a7b
  file: sd_xl_base_1.0.safetensors
  sha256: 31e35c80fc4829d14f90153f4c74cd59c90b779f6afe05a74cd6120b893f7e5b
  family: sdxl-base
variants:
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
