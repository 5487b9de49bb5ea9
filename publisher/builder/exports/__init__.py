"""Turns an existing ONNX export back into networks, and holds those against its own graphs."""
