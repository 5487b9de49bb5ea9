"""Weights, streamed from a checkpoint into external data."""
