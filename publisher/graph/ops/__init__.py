"""The ONNX nodes of each ATen operation. `table.py` lists them all."""
