"""The gate before a release, and the static check that anyone can run on an ONNX file."""
