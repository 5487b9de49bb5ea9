"""Runs a weightless torch module, and records the ATen operations that it calls as an ONNX graph."""
