"""Tensor names as the original code bases and older libraries wrote them, and as diffusers does now."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from publisher.sources.formats.tensors import Tensors, as_convolution, as_linear, rows, transposed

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
_VAE_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "proj_out": "to_out.0",
    "norm": "group_norm",
    "query": "to_q",
    "key": "to_k",
    "value": "to_v",
    "proj_attn": "to_out.0",
}
_OPEN_CLIP = {
    "positional_embedding": "embeddings.position_embedding.weight",
    "token_embedding": "embeddings.token_embedding",
    "ln_final": "final_layer_norm",
    "transformer.resblocks": "encoder.layers",
}
_OPEN_CLIP_LAYER = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn": "self_attn",
    "c_fc": "fc1",
    "c_proj": "fc2",
}
# Tensors that files hold beside a network's own, and that drawing never needs.
_VAE_TRAINING = ("loss.", "model_ema.", "discriminator.", "global_step", "epoch")
_CLIP_IMAGE_SIDE = ("vision_model.", "visual.", "visual_projection.", "logit_scale", "attn_mask")
_LAYER = re.compile(r"text_model\.encoder\.layers\.(\d{1,9})\.")


def with_prefix_replaced(name: str, prefixes: Mapping[str, str]) -> str:
    parts = name.split(".", 8)
    for length in range(len(parts), 0, -1):
        if (prefix := ".".join(parts[:length])) in prefixes:
            return prefixes[prefix] + name[len(prefix) :]
    return name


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


def vae_tensors(stored: Tensors, config: Mapping[str, Any]) -> Tensors:
    """From the original names, diffusers' old or current ones, or a mixture. Training leftovers go."""
    levels = len(config.get("block_out_channels", ()))
    prefixes = {}
    for half in ("encoder", "decoder"):
        prefixes[f"{half}.norm_out"] = f"{half}.conv_norm_out"
        prefixes[f"{half}.mid.attn_1"] = f"{half}.mid_block.attentions.0"
        prefixes |= {f"{half}.mid.block_{n + 1}": f"{half}.mid_block.resnets.{n}" for n in range(2)}
    for level in range(levels):
        down, up = f"encoder.down_blocks.{level}", f"decoder.up_blocks.{levels - 1 - level}"
        prefixes[f"encoder.down.{level}.block"] = f"{down}.resnets"
        prefixes[f"encoder.down.{level}.downsample"] = f"{down}.downsamplers.0"
        prefixes[f"decoder.up.{level}.block"] = f"{up}.resnets"
        prefixes[f"decoder.up.{level}.upsample"] = f"{up}.upsamplers.0"

    tensors = {}
    for original, tensor in stored.items():
        name = with_prefix_replaced(original, prefixes).replace("nin_shortcut", "conv_shortcut")
        block, attention, inner = name.partition(".attentions.0.")
        if attention:
            tensors[block + attention + with_prefix_replaced(inner, _VAE_ATTENTION)] = as_linear(tensor)
        elif not name.startswith(_VAE_TRAINING):
            tensors[name] = tensor
    return tensors


def _nested(stored: Tensors, prefix: str, inside: tuple[str, ...]) -> Tensors:
    """Restore a level that some versions of transformers omit. Of two spellings, the nested one counts.

    `position_ids` is always 0, 1, 2, ..., whatever merging and rounding have made of the stored one.
    """
    tensors = {prefix + name: tensor for name, tensor in stored.items() if name.startswith(inside)}
    tensors |= {name: tensor for name, tensor in stored.items() if not name.startswith(inside)}
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("position_ids")}


def clip_tensors(stored: Tensors) -> Tensors:
    """Without what serves only to compare text with images."""
    # A web UI that saves while textual inversion is hooked in leaves `wrapped` in a name.
    unwrapped = {
        name.replace(".wrapped.", "."): tensor
        for name, tensor in stored.items()
        if not name.removeprefix("text_model.").startswith(_CLIP_IMAGE_SIDE)
    }
    return _nested(unwrapped, "text_model.", ("embeddings.", "encoder.", "final_layer_norm."))


def for_clip_class(tensors: Tensors, class_name: str) -> Tensors:
    """Without the projection of the pooled embedding, unless this class of CLIP has one."""
    projects = class_name.endswith("Projection")
    return {
        name: tensor
        for name, tensor in tensors.items()
        if projects or not name.removeprefix("text_model.").startswith("text_projection")
    }


def safety_checker_tensors(stored: Tensors) -> Tensors:
    parts = ("embeddings.", "encoder.", "pre_layrnorm.", "post_layernorm.")
    return _nested(stored, "vision_model.", tuple(f"vision_model.{part}" for part in parts))


def open_clip_tensors(original: Tensors) -> Tensors:
    tensors = {}
    for old, tensor in original.items():
        name = ".".join(_OPEN_CLIP_LAYER.get(p, p) for p in with_prefix_replaced(old, _OPEN_CLIP).split("."))
        attention, packed, kind = name.partition(".in_proj_")
        if packed and tensor.shape and tensor.shape[0] % 3 == 0:
            width = tensor.shape[0] // 3
            for index, part in enumerate("qkv"):
                tensors[f"{attention}.{part}_proj.{kind}"] = rows(tensor, index * width, (index + 1) * width)
        else:
            tensors[name] = tensor
    # OpenCLIP multiplies from the right. Under `text_projection.weight` it has been transposed already.
    if "text_projection" in tensors:
        tensors["text_projection.weight"] = transposed(tensors.pop("text_projection"))
    return clip_tensors(tensors)


def without_layers(tensors: Mapping[str, Any], layers: range) -> Tensors:
    """A text encoder's tensors without those of some layers."""
    return {n: t for n, t in tensors.items() if not (layer := _LAYER.match(n)) or int(layer[1]) not in layers}
