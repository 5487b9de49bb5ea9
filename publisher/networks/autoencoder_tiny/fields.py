"""The fields of a tiny autoencoder's config."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.config_fields import (
    Activation,
    ConfigFields,
    Flag,
    Levels,
    Number,
    Small,
    Width,
    WrongField,
)


class TinyAutoencoderFields(ConfigFields):
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    latent_channels: Annotated[int, Field(ge=1, le=256)] = 4
    encoder_block_out_channels: Levels[Width] = Field([64] * 4)
    decoder_block_out_channels: Levels[Width] = Field([64] * 4)
    num_encoder_blocks: Levels[Small] = Field([1, 3, 3, 3])
    num_decoder_blocks: Levels[Small] = Field([3, 3, 3, 1])
    act_fn: Activation = "relu"
    upsample_fn: Literal["nearest"] = "nearest"
    upsampling_scaling_factor: Literal[2] = 2
    # It takes latents as the denoiser gives them.
    scaling_factor: Annotated[Number, Field(ge=1, le=1)] = 1
    force_upcast: Flag = None

    @property
    def pixels_per_latent(self) -> int:
        return int(2 ** (len(self.decoder_block_out_channels) - 1))

    def faults(self) -> Iterator[WrongField]:
        levels = len(self.decoder_block_out_channels)
        for name in ("encoder_block_out_channels", "num_encoder_blocks", "num_decoder_blocks"):
            if len(getattr(self, name)) != levels:
                yield name, f"it must have {levels} entries, as decoder_block_out_channels has"
