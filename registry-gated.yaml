# The shipped recipes whose sources are gated. Accept each one's terms on the Hub, and set HF_TOKEN. Their
# repositories stay private whatever `visibility` says: see docs/registry.md.
destination: registry  # a folder, or hf://NAMESPACE
# publisher_url: https://example.org/publisher.git  # where the cards tell people to get publisher
recipes:
  - recipes/flux1-schnell.yaml
  - recipes/flux1-dev.yaml
  - recipes/sd35-medium.yaml
  - recipes/sd35-large.yaml
aliases:
  flux1-schnell-onnx: {default: int4-cpu}
  flux1-dev-onnx: {default: int4-cpu}
  sd35-medium-onnx: {default: int4-cpu}
  sd35-large-onnx: {default: int4-cpu}
