# What `publisher plan` and the nightly workflow publish, and where.
destination: registry  # a folder, or hf://NAMESPACE
visibility: private  # of new Hub repositories
recipes:
  - recipes/sd14.yaml
  - recipes/sd15.yaml
  - recipes/sd15-inpaint.yaml
  - recipes/sd21.yaml
  - recipes/sd21-base.yaml
  - recipes/sdxl-base.yaml
  - recipes/sdxl-refiner.yaml
  - recipes/sd-vae-ft-mse.yaml
  - recipes/sdxl-vae.yaml
aliases:
  sd14-onnx: {default: fp32-cpu}
  sd15-onnx: {default: fp32-cpu}
  sd15-inpaint-onnx: {default: fp32-cpu}
  sd21-onnx: {default: fp32-cpu}
  sd21-base-onnx: {default: fp32-cpu}
  sdxl-base-onnx: {default: fp32-cpu}
  sdxl-refiner-onnx: {default: fp32-cpu}
  sd-vae-ft-mse-onnx: {default: fp32-cpu}
  sdxl-vae-onnx: {default: fp32-cpu}
