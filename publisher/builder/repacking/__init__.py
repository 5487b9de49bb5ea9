"""Publishes an ONNX graph as it is, where its weights cannot be read back as a checkpoint's."""
