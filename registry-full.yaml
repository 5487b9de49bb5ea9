# Every shipped recipe whose source is not gated; registry-gated.yaml has the others. It is too large for the
# private storage of a free Hub account: see docs/nightly.md.
destination: registry  # a folder, or hf://NAMESPACE
visibility: private  # of new Hub repositories
# publisher_url: https://example.org/publisher.git  # where the cards tell people to get publisher
recipes:
  - recipes/sd14.yaml
  - recipes/sd15.yaml
  - recipes/sd15-inpaint.yaml
  - recipes/instruct-pix2pix.yaml
  - recipes/sd21.yaml
  - recipes/sd21-base.yaml
  - recipes/sdxl-base.yaml
  - recipes/sdxl-refiner.yaml
  - recipes/sd-vae-ft-mse.yaml
  - recipes/sdxl-vae.yaml
  - recipes/sd14-pruned.yaml
  - recipes/sd15-pruned.yaml
  - recipes/sd15-pruned-ema.yaml
  - recipes/sd15-pruned-emaonly.yaml
  - recipes/sd15-inpaint-pruned.yaml
  - recipes/instruct-pix2pix-pruned.yaml
  - recipes/sd21-pruned.yaml
  - recipes/sd21-base-pruned.yaml
  - recipes/sdxl-base-pruned.yaml
  - recipes/sdxl-refiner-pruned.yaml
  - recipes/flux2-klein-4b.yaml
  - recipes/z-image-turbo.yaml
aliases:
  sd14-onnx: {default: fp32-cpu}
  sd15-onnx: {default: fp32-cpu}
  sd15-inpaint-onnx: {default: fp32-cpu}
  instruct-pix2pix-onnx: {default: fp32-cpu}
  sd21-onnx: {default: fp32-cpu}
  sd21-base-onnx: {default: fp32-cpu}
  sdxl-base-onnx: {default: fp32-cpu}
  sdxl-refiner-onnx: {default: fp32-cpu}
  sd-vae-ft-mse-onnx: {default: fp32-cpu}
  sdxl-vae-onnx: {default: fp32-cpu}
  sd14-pruned-onnx: {default: fp32-cpu}
  sd15-pruned-onnx: {default: fp32-cpu}
  sd15-pruned-ema-onnx: {default: fp32-cpu}
  sd15-pruned-emaonly-onnx: {default: fp32-cpu}
  sd15-inpaint-pruned-onnx: {default: fp32-cpu}
  instruct-pix2pix-pruned-onnx: {default: fp32-cpu}
  sd21-pruned-onnx: {default: fp32-cpu}
  sd21-base-pruned-onnx: {default: fp32-cpu}
  sdxl-base-pruned-onnx: {default: fp32-cpu}
  sdxl-refiner-pruned-onnx: {default: fp32-cpu}
  flux2-klein-4b-onnx: {default: int4-cpu}
  z-image-turbo-onnx: {default: int4-cpu}
