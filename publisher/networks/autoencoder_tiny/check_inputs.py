"""A tiny autoencoder is checked on the inputs that a VAE is."""

from publisher.networks.autoencoder_kl.check_inputs import CHECK_INPUTS

__all__ = ["CHECK_INPUTS"]
