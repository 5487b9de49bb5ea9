"""The model families, as data. Nothing here imports torch."""
