"""Stable Diffusion's safety checker."""
