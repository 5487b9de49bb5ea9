"""The fields of a UNet's config."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from publisher.networks.config_fields import (
    Activation,
    BlockFields,
    Depth,
    Flag,
    Fraction,
    Levels,
    Number,
    Positive,
    Side,
    Small,
    Width,
    WrongField,
    each_level,
)

MAX_TRANSFORMER_BLOCKS = 512
# The inputs of SDXL's UNet that diffusers takes in `added_cond_kwargs`.
ADDED_CONDITIONS = ("text_embeds", "time_ids")
MID_RESIDUAL = "mid_block_additional_residual"


class DownPathFields(BlockFields):
    """What a UNet has in common with a ControlNet, which is a copy of its first half."""

    sample_size: (
        Annotated[int, Field(ge=1, le=1024)] | Annotated[list[Side], Field(min_length=2, max_length=2)] | None
    ) = None
    in_channels: Width = 4
    out_channels: Width = 4
    down_block_types: Levels[
        Literal["CrossAttnDownBlock2D", "DownBlock2D", "AttnDownBlock2D", "SimpleCrossAttnDownBlock2D"]
    ] = Field(["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"])
    mid_block_type: Literal[
        "UNetMidBlock2DCrossAttn", "UNetMidBlock2D", "UNetMidBlock2DSimpleCrossAttn", None
    ] = None
    layers_per_block: Annotated[Small, Field(ge=1)] | Levels[Annotated[Small, Field(ge=1)]] = 2
    transformer_layers_per_block: Depth | Levels[Depth | Levels[Depth]] = 1
    reverse_transformer_layers_per_block: Levels[Depth | Levels[Depth]] | None = None
    attention_head_dim: Width | Levels[Width] = 8
    cross_attention_dim: Width | Levels[Width] = 1280
    only_cross_attention: bool | Levels[bool] = False
    downsample_padding: Literal[0, 1] = 1
    conv_in_kernel: Literal[1, 3, 5, 7] = 3
    conv_out_kernel: Literal[1, 3, 5, 7] = 3
    freq_shift: Annotated[Number, Field(ge=0, le=1)] = 0
    norm_eps: Annotated[Positive, Field(le=1)] = 1e-5
    dropout: Fraction = 0
    mid_block_scale_factor: Positive = 1
    resnet_out_scale_factor: Positive = 1
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    time_embedding_type: Literal["positional"] = "positional"
    time_embedding_dim: Width | None = None
    time_embedding_act_fn: Activation | None = None
    timestep_post_act: Activation | None = None
    time_cond_proj_dim: Annotated[Width, Field(ge=4)] | None = None
    addition_embed_type: Literal["text_time", None] = None
    addition_time_embed_dim: Annotated[Width, Field(ge=4)] | None = None
    projection_class_embeddings_input_dim: Width | None = None
    attention_type: Literal["default"] = "default"
    # Inputs and layers that no pipeline of Stable Diffusion 1, 2 or XL has.
    class_embed_type: None = None
    num_class_embeds: None = None
    encoder_hid_dim: None = None
    encoder_hid_dim_type: None = None
    cross_attention_norm: None = None
    dual_cross_attention: Literal[False, None] = None
    class_embeddings_concat: Literal[False, None] = None
    center_input_sample: Flag = None
    flip_sin_to_cos: bool = True
    use_linear_projection: Flag = None
    upcast_attention: Flag = None
    resnet_skip_time_act: Flag = None
    mid_block_only_cross_attention: Flag = None

    @property
    def context_width(self) -> int:
        """The width of the text states that it takes."""
        return int(each_level(self.cross_attention_dim, 1)[0])

    def count_time_ids(self, pooled_width: int | None) -> int:
        """How many numbers about the picture SDXL takes beside its pooled embedding."""
        assert self.projection_class_embeddings_input_dim and self.addition_time_embed_dim and pooled_width
        return (self.projection_class_embeddings_input_dim - pooled_width) // self.addition_time_embed_dim

    def faults(self) -> Iterator[WrongField]:
        yield from self.level_faults(
            *("down_block_types", "up_block_types", "layers_per_block", "transformer_layers_per_block"),
            *("reverse_transformer_layers_per_block", "attention_head_dim", "cross_attention_dim"),
            "only_cross_attention",
        )
        widths = self.block_out_channels
        heads = each_level(self.attention_head_dim, len(widths))
        if any(width % count for width, count in zip(widths, heads, strict=True)):
            yield (
                "attention_head_dim",
                f"{self.attention_head_dim} does not divide block_out_channels, {widths}",
            )
        blocks = 0
        for layers, depth in zip(
            each_level(self.layers_per_block, len(widths)),
            each_level(self.transformer_layers_per_block, len(widths)),
            strict=True,
        ):
            if isinstance(depth, list) and (
                len(depth) != layers or not self.reverse_transformer_layers_per_block
            ):
                yield "transformer_layers_per_block", "it does not fit layers_per_block and its reverse"
            blocks += (2 * layers + 1) * max(each_level(depth, 1))
        if blocks > MAX_TRANSFORMER_BLOCKS:
            yield "transformer_layers_per_block", f"it makes more than {MAX_TRANSFORMER_BLOCKS} blocks"
        for name in ("addition_time_embed_dim", "projection_class_embeddings_input_dim"):
            if self.addition_embed_type and getattr(self, name) is None:
                yield name, "addition_embed_type needs it"


class UnetFields(DownPathFields):
    up_block_types: Levels[
        Literal["CrossAttnUpBlock2D", "UpBlock2D", "AttnUpBlock2D", "SimpleCrossAttnUpBlock2D"]
    ] = Field(["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"])
    num_attention_heads: None = None


def residual_shapes(config: DownPathFields, sample: Sequence[Any]) -> dict[str, tuple[Any, ...]]:
    """The name and the shape of each residual that a ControlNet gives a UNet, for latents of this shape."""
    (batch, _, *sides), widths = sample, config.block_out_channels
    shapes = [(batch, widths[0], *sides)]
    for level, layers in enumerate(each_level(config.layers_per_block, len(widths))):
        shapes += [(batch, widths[level], *sides)] * layers
        if level < len(widths) - 1:
            sides = [(side + config.downsample_padding) // 2 for side in sides]
            shapes.append((batch, widths[level], *sides))
    down = {f"down_block_{number}_additional_residual": shape for number, shape in enumerate(shapes)}
    return down | {MID_RESIDUAL: shapes[-1]}


def residual_names(config: DownPathFields) -> list[str]:
    return list(residual_shapes(config, (1, 1, 1, 1)))
