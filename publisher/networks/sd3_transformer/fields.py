"""The fields of the config of Stable Diffusion 3's transformer."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.config_fields import Width, WrongField
from publisher.networks.transformer_fields import Heads, HeadSize, Layers, TransformerFields


class Sd3Fields(TransformerFields):
    sample_size: Annotated[int, Field(ge=2, le=1024)] = 128
    patch_size: Literal[2] = 2
    in_channels: Width = 16
    out_channels: Width | None = 16
    num_layers: Layers = 18
    attention_head_dim: HeadSize = 64
    num_attention_heads: Heads = 18
    joint_attention_dim: Width = 4096
    caption_projection_dim: Width = 1152
    pooled_projection_dim: Width = 2048
    # The tokens along a side of its table of positions, and so of its largest picture.
    pos_embed_max_size: Annotated[int, Field(ge=16, le=512)] = 96
    dual_attention_layers: Annotated[list[int], Field(max_length=128)] = Field([])
    qk_norm: Literal["rms_norm", None] = None

    @property
    def latent_channels(self) -> int:
        return self.in_channels

    @property
    def context_width(self) -> int:
        return self.joint_attention_dim

    @property
    def pooled_width(self) -> int:
        return self.pooled_projection_dim

    def faults(self) -> Iterator[WrongField]:
        width = self.num_attention_heads * self.attention_head_dim
        if self.caption_projection_dim != width:
            yield (
                "caption_projection_dim",
                f"it is {self.caption_projection_dim}, and the heads come to {width}",
            )
        if self.out_channels not in (None, self.in_channels):
            yield "in_channels", f"it is {self.in_channels}, and out_channels is {self.out_channels}"
