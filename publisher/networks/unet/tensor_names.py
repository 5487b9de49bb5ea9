"""A UNet's tensors under the names of the original code, which single files have."""

from collections.abc import Iterator, Mapping
from typing import Any

from publisher.checkpoint import Tensors
from publisher.networks.tensor_views import as_convolution, as_linear, with_prefix_replaced

_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_ENDS = {
    "input_blocks.0.0": "conv_in",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "time_embed.cond_proj": "time_embedding.cond_proj",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}


def _unet_blocks(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The original numbers a UNet's layers straight through; diffusers numbers them within each level."""
    down, up = config.get("down_block_types", ()), config.get("up_block_types", ())
    layers = config.get("layers_per_block", 2)
    depths = layers if isinstance(layers, list) else [layers] * len(down)
    number = 1
    for level, depth in enumerate(depths):
        for layer in range(depth):
            yield f"input_blocks.{number}.0", f"down_blocks.{level}.resnets.{layer}"
            yield f"input_blocks.{number}.1", f"down_blocks.{level}.attentions.{layer}"
            number += 1
        yield f"input_blocks.{number}.0.op", f"down_blocks.{level}.downsamplers.0.conv"
        number += 1
    yield "middle_block.0", "mid_block.resnets.0"
    yield "middle_block.1", "mid_block.attentions.0"
    yield "middle_block.2", "mid_block.resnets.1"
    number = 0
    for level, (kind, depth) in enumerate(zip(up, reversed(depths), strict=False)):
        has_attention = "Attn" in kind
        for layer in range(depth + 1):
            yield f"output_blocks.{number}.0", f"up_blocks.{level}.resnets.{layer}"
            if has_attention:
                yield f"output_blocks.{number}.1", f"up_blocks.{level}.attentions.{layer}"
            number += 1
        yield f"output_blocks.{number - 1}.{1 + has_attention}", f"up_blocks.{level}.upsamplers.0"


def unet_prefixes(config: Mapping[str, Any]) -> dict[str, str]:
    """diffusers' name for each module of the original UNet, or for the module that it lies in."""
    prefixes = dict(_UNET_ENDS)
    for original, current in _unet_blocks(config):
        if ".resnets." in current:
            prefixes |= {f"{original}.{old}": f"{current}.{new}" for old, new in _RESNET.items()}
        else:
            prefixes[original] = current
    return prefixes


def unet_tensors(original: Tensors, config: Mapping[str, Any]) -> Tensors:
    prefixes = unet_prefixes(config)
    # Converters disagree on whether these projections are matrices or 1x1 convolutions.
    project = as_linear if config.get("use_linear_projection") else as_convolution
    return {
        with_prefix_replaced(name, prefixes): (
            project(tensor) if name.endswith((".proj_in.weight", ".proj_out.weight")) else tensor
        )
        for name, tensor in original.items()
    }
