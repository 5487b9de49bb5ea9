"""The fields of the config of FLUX.1's transformer."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from publisher.networks.config_fields import Flag, Width, WrongField
from publisher.networks.transformer_fields import (
    Heads,
    HeadSize,
    Layers,
    RotaryAxes,
    TransformerFields,
    rotary_faults,
)


class PackedTransformerFields(TransformerFields):
    """Of FLUX.1 and FLUX.2, whose pipelines pack the latents into tokens."""

    position_axes: ClassVar[int]

    patch_size: Literal[1] = 1
    in_channels: Annotated[Width, Field(multiple_of=4)] = 64
    out_channels: Width | None = None
    num_layers: Layers = 19
    num_single_layers: Layers = 38
    attention_head_dim: HeadSize = 128
    num_attention_heads: Heads = 24
    joint_attention_dim: Width = 4096
    guidance_embeds: Flag = False
    axes_dims_rope: RotaryAxes = Field([16, 56, 56])

    @property
    def latent_channels(self) -> int:
        return int(self.in_channels // self.latents_per_token**2)

    @property
    def context_width(self) -> int:
        return self.joint_attention_dim

    @property
    def takes_guidance(self) -> bool:
        return bool(self.guidance_embeds)

    def faults(self) -> Iterator[WrongField]:
        yield from rotary_faults(
            "axes_dims_rope", self.axes_dims_rope, self.position_axes, self.attention_head_dim
        )
        if self.out_channels not in (None, self.in_channels):
            yield (
                "in_channels",
                "it is not out_channels, as in the Fill and Control models, which are not supported",
            )


class FluxFields(PackedTransformerFields):
    position_axes = 3

    pooled_projection_dim: Width = 768

    @property
    def pooled_width(self) -> int:
        return self.pooled_projection_dim
