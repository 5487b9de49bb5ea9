"""Stable Diffusion's VAE."""
