"""A VAE's two graphs in a pipeline."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput

from publisher.networks.graph_module import GraphModule, Note, Runner, config_with_defaults, first, watch
from publisher.schedulers import Config


class Decoding(GraphModule):
    """The half that all autoencoders have alike."""

    def decode(self, latents: torch.Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        # The decoder needs the most memory of all, and gains nothing from a batch.
        rows = self.graph("decoder").inputs[0].shape[0]
        parts = torch.split(latents, rows if isinstance(rows, int) else 1)
        image = torch.cat([first(self.run("decoder", latent_sample=part)) for part in parts])
        return DecoderOutput(sample=image) if return_dict else (image,)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        watch(
            module,
            "decode",
            lambda result, latents, **_: note("decoder", latent_sample=latents, sample=result[0]),
        )


class Vae(Decoding):
    library_class = "AutoencoderKL"

    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(config_with_defaults(getattr(diffusers, self.library_class), config), graphs)

    def encode(self, image: torch.Tensor, return_dict: bool = True) -> Any:
        outputs = self.run("encoder", sample=image)
        parameters = outputs.get("latent_parameters")
        if parameters is None:
            # Older exports give a sample alone, which is a distribution with no spread.
            parameters = torch.cat([first(outputs), torch.full_like(first(outputs), -torch.inf)], dim=1)
        distribution = DiagonalGaussianDistribution(parameters)
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        def noting(result: Any, image: torch.Tensor, **others: Any) -> None:
            note("encoder", sample=image, latent_parameters=result[0].parameters)

        watch(module, "encode", noting)
        Decoding.record(module, note)


STAND_IN = Vae
