"""The fields of the config of FLUX.2's VAE."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.autoencoder_kl.fields import VaeFields
from publisher.networks.config_fields import Levels, Number, Positive, Side, Small, Width, WrongField


class Flux2VaeFields(VaeFields):
    block_out_channels: Levels[Width] = Field([128, 256, 512, 512])
    decoder_block_out_channels: Levels[Width] | None = None
    down_block_types: Levels[Literal["DownEncoderBlock2D", "AttnDownEncoderBlock2D"]] = Field(
        ["DownEncoderBlock2D"] * 4
    )
    up_block_types: Levels[Literal["UpDecoderBlock2D", "AttnUpDecoderBlock2D"]] = Field(
        ["UpDecoderBlock2D"] * 4
    )
    layers_per_block: Annotated[Small, Field(ge=1)] = 2
    latent_channels: Annotated[int, Field(ge=1, le=256)] = 32
    sample_size: Side | Annotated[list[Side], Field(min_length=1, max_length=2)] = 1024
    # Its pipeline normalizes the latents by the statistics of a batch norm instead.
    scaling_factor: Annotated[Number, Field(ge=1e-3, le=1e3)] = 1
    batch_norm_eps: Annotated[Positive, Field(le=1)] = 1e-4
    patch_size: Annotated[list[Literal[2]], Field(min_length=2, max_length=2)] = Field([2, 2])

    def faults(self) -> Iterator[WrongField]:
        yield from super().faults()
        yield from self.level_faults("decoder_block_out_channels")
