name: my-model-onnx
license: creativeml-openrail-m
source: {repo: acme/my-model, file: my-model.safetensors, family: sd15, ema: true, prediction_type: v_prediction}
vae: {repo: stabilityai/sd-vae-ft-mse}
loras:
  - {repo: acme/style, scale: 0.8}
clip_skip: 2
scheduler: DPMSolverMultistepScheduler
components: [text_encoder, unet, vae]
safety_checker: false
shard_size: 2GB
calibration_prompts: [a lighthouse, a fox]
samples:
  - {prompt: a lighthouse at dusk, seed: 7, steps: 20, size: 512x512}
card: {text: A fine-tune., tags: [landscape]}
variants:
  fp16-cuda: {precision: fp16, target: cuda, precisions: {vae: fp32}, fp32_io: true, keep_fp32: [unet.conv_out]}
matrix: {precision: fp16, target: directml, opset: [14, 15], size: 512x768, batch: 1}
