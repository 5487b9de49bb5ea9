"""A tiny autoencoder's two graphs in a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import AutoencoderTiny
from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput

from publisher.networks.autoencoder_kl.stand_in import Decoding
from publisher.networks.graph_module import Note, Runner, config_with_defaults, first, watch
from publisher.schedulers import Config


class TinyAutoencoder(Decoding):
    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(config_with_defaults(AutoencoderTiny, config), graphs)

    def encode(self, image: torch.Tensor, return_dict: bool = True) -> Any:
        latents = first(self.run("encoder", sample=image))
        return AutoencoderTinyOutput(latents=latents) if return_dict else (latents,)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        watch(
            module,
            "encode",
            lambda result, image, **_: note("encoder", sample=image, latent_sample=result[0]),
        )
        Decoding.record(module, note)


STAND_IN = TinyAutoencoder
