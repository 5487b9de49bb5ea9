"""The rewrites of a traced graph, one onnx_ir pass a file. `order.py` says which run, and when."""
