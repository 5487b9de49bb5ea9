"""Reads the graphs of an existing ONNX export, and finds their weights."""
