"""FLUX.2's VAE is checked on the inputs that any VAE is."""

from publisher.networks.autoencoder_kl.check_inputs import CHECK_INPUTS

__all__ = ["CHECK_INPUTS"]
