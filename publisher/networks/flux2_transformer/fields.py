"""The fields of the config of FLUX.2's transformer."""

from typing import Annotated

from pydantic import Field

from publisher.networks.config_fields import Positive, Width
from publisher.networks.flux_transformer.fields import PackedTransformerFields
from publisher.networks.transformer_fields import Heads, Layers, RotaryAxes


class Flux2Fields(PackedTransformerFields):
    position_axes = 4

    in_channels: Annotated[Width, Field(multiple_of=4)] = 128
    num_layers: Layers = 8
    num_single_layers: Layers = 48
    num_attention_heads: Heads = 48
    joint_attention_dim: Width = 15360
    guidance_embeds: bool = True
    axes_dims_rope: RotaryAxes = Field([32] * 4)
    timestep_guidance_channels: Annotated[Width, Field(ge=4)] = 256
    mlp_ratio: Annotated[Positive, Field(ge=1, le=16)] = 3
    rope_theta: Annotated[Positive, Field(ge=1)] = 2000
    eps: Annotated[Positive, Field(le=1)] = 1e-6

    @property
    def takes_guidance(self) -> bool:
        """klein's pipeline gives none, even to a transformer that could take it."""
        return False
