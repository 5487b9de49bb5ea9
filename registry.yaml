# What `publisher plan` and the nightly workflow publish, and where. Two releases of all this fit a free Hub
# account. registry-full.yaml and registry-gated.yaml have the other shipped recipes.
destination: registry  # a folder, or hf://NAMESPACE
visibility: private  # of new Hub repositories
# publisher_url: https://example.org/publisher.git  # where the cards tell people to get publisher
recipes:
  - recipes/sd15.yaml
  - recipes/sd15-inpaint.yaml
  - recipes/sd-vae-ft-mse.yaml
  - recipes/sdxl-vae.yaml
aliases:
  sd15-onnx: {default: fp32-cpu}
  sd15-inpaint-onnx: {default: fp32-cpu}
  sd-vae-ft-mse-onnx: {default: fp32-cpu}
  sdxl-vae-onnx: {default: fp32-cpu}
