"""FLUX.2's VAE is called as any VAE is."""

from dataclasses import replace
from typing import Any

from diffusers import AutoencoderKLFlux2

from publisher.networks.autoencoder_flux2.latent_statistics import EPSILON, STATISTICS
from publisher.networks.autoencoder_kl import calls
from publisher.schedulers import Config


def _construct(class_name: str, config: Config) -> Any:
    """diffusers would warn of the fields that are not its own."""
    others = {name: config.pop(name) for name in ("force_upcast", EPSILON, *STATISTICS) if name in config}
    module = AutoencoderKLFlux2.from_config(config)
    module.register_to_config(**others)
    return module


NETWORK = replace(calls.NETWORK, construct=_construct)
