"""Graphs from configs. Nothing here reads a weight."""
