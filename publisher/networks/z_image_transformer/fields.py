"""The fields of the config of Z-Image's transformer."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.config_fields import Levels, Positive, Side, Small, Width, WrongField
from publisher.networks.transformer_fields import Heads, Layers, RotaryAxes, TransformerFields, rotary_faults


class ZImageFields(TransformerFields):
    all_patch_size: Annotated[list[Literal[2]], Field(min_length=1, max_length=1)] = Field([2])
    all_f_patch_size: Annotated[list[Literal[1]], Field(min_length=1, max_length=1)] = Field([1])
    in_channels: Width = 16
    dim: Width = 3840
    n_layers: Layers = 30
    n_refiner_layers: Small = 2
    n_heads: Heads = 30
    n_kv_heads: Heads = 30
    norm_eps: Annotated[Positive, Field(le=1)] = 1e-5
    qk_norm: bool = True
    cap_feat_dim: Width = 2560
    # The Omni model's, which also reads pictures.
    siglip_feat_dim: None = None
    rope_theta: Annotated[Positive, Field(ge=1)] = 256
    t_scale: Positive = 1000
    axes_dims: RotaryAxes = Field([32, 48, 48])
    axes_lens: Annotated[Levels[Side], Field(min_length=3, max_length=3)] = Field([1024, 512, 512])

    @property
    def latent_channels(self) -> int:
        return self.in_channels

    @property
    def context_width(self) -> int:
        return self.cap_feat_dim

    def faults(self) -> Iterator[WrongField]:
        if self.dim % self.n_heads:
            yield "n_heads", f"{self.n_heads} does not divide dim, {self.dim}"
        yield from rotary_faults("axes_dims", self.axes_dims, 3, self.dim // self.n_heads)
