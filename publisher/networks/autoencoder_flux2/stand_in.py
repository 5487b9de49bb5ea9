"""The two graphs of FLUX.2's VAE in a pipeline."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch

from publisher.networks.autoencoder_flux2.latent_statistics import STATISTICS
from publisher.networks.autoencoder_kl.stand_in import Vae
from publisher.networks.graph_module import Runner
from publisher.schedulers import Config


class Flux2Vae(Vae):
    library_class = "AutoencoderKLFlux2"

    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(config, graphs)
        # The pipeline normalizes the latents itself, by the statistics of this batch norm.
        self.bn = SimpleNamespace(
            **{name.removeprefix("bn."): torch.tensor(config[field]) for field, name in STATISTICS.items()}
        )


STAND_IN = Flux2Vae
