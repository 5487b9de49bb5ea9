"""How a source's files are read: diffusers folders, single files, ONNX exports, LoRAs."""
