"""FLUX.2's VAE is called as any VAE is."""

from publisher.networks.autoencoder_kl.calls import NETWORK

__all__ = ["NETWORK"]
