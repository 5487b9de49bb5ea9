"""Stable Diffusion's denoiser."""
