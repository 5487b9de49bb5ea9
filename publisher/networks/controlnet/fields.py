"""The fields of a ControlNet's config."""

from typing import Literal

from pydantic import Field

from publisher.networks.config_fields import Flag, Levels, Width
from publisher.networks.unet.fields import DownPathFields


class ControlNetFields(DownPathFields):
    num_attention_heads: Width | Levels[Width] | None = None
    conditioning_channels: Width = 3
    conditioning_embedding_out_channels: Levels[Width] = Field([16, 32, 96, 256])
    controlnet_conditioning_channel_order: Literal["rgb", "bgr"] = "rgb"
    global_pool_conditions: Flag = None

    @property
    def pixels_per_latent(self) -> int:
        """By how much it shrinks the picture that steers it."""
        return int(2 ** (len(self.conditioning_embedding_out_channels) - 1))
