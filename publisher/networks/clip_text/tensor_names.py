"""CLIP's tensors under the names of OpenCLIP and of each version of transformers."""

import re
from collections.abc import Mapping
from typing import Any

from publisher.checkpoint import Tensors
from publisher.networks.tensor_views import rows, transposed, with_prefix_replaced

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
# Tensors that files hold beside the text encoder's own.
_CLIP_IMAGE_SIDE = ("vision_model.", "visual.", "visual_projection.", "logit_scale", "attn_mask")
_LAYER = re.compile(r"text_model\.encoder\.layers\.(\d{1,9})\.")


def nested(stored: Tensors, prefix: str, inside: tuple[str, ...]) -> Tensors:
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
    return nested(unwrapped, "text_model.", ("embeddings.", "encoder.", "final_layer_norm."))


def for_clip_class(tensors: Tensors, class_name: str) -> Tensors:
    """Without the projection of the pooled embedding, unless this class of CLIP has one."""
    projects = class_name.endswith("Projection")
    return {
        name: tensor
        for name, tensor in tensors.items()
        if projects or not name.removeprefix("text_model.").startswith("text_projection")
    }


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
