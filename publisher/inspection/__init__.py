"""The static check that anyone can run on an ONNX file: `publisher inspect`."""
