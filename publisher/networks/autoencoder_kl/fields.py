"""The fields of a VAE's config."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.config_fields import (
    BlockFields,
    Flag,
    Levels,
    Number,
    Positive,
    Side,
    Small,
    Width,
    WrongField,
)


class VaeFields(BlockFields):
    block_out_channels: Levels[Width] = Field([64])
    down_block_types: Levels[Literal["DownEncoderBlock2D", "AttnDownEncoderBlock2D"]] = Field(
        ["DownEncoderBlock2D"]
    )
    up_block_types: Levels[Literal["UpDecoderBlock2D", "AttnUpDecoderBlock2D"]] = Field(["UpDecoderBlock2D"])
    layers_per_block: Annotated[Small, Field(ge=1)] = 1
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    latent_channels: Annotated[int, Field(ge=1, le=256)] = 4
    sample_size: Side | Annotated[list[Side], Field(min_length=1, max_length=2)] = 32
    scaling_factor: Annotated[Number, Field(ge=1e-3, le=1e3)] = 0.18215
    shift_factor: Number | None = None
    latents_mean: list[Number] | None = None
    latents_std: list[Positive] | None = None
    force_upcast: Flag = None
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True

    @property
    def pixels_per_latent(self) -> int:
        return int(2 ** (len(self.block_out_channels) - 1))

    def faults(self) -> Iterator[WrongField]:
        yield from self.level_faults("down_block_types", "up_block_types")
        for name in ("latents_mean", "latents_std"):
            if (values := getattr(self, name)) is not None and len(values) != self.latent_channels:
                yield name, f"it has {len(values)} entries, and latent_channels is {self.latent_channels}"
