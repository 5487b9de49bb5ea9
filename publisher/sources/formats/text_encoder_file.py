"""Finds a text encoder in a single file: alone, or inside a whole checkpoint."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from publisher.cache import key_of
from publisher.checkpoint import Network, StoredTensor, Tensors
from publisher.families.slots import CLIP_TOKENIZER, PROJECTING_CLIP, TEXT_ENCODER, TOKENIZER_CLASS
from publisher.networks.clip_text import tensor_names as clip_names
from publisher.networks.kinds import kind_of
from publisher.networks.tensor_views import size_of, under
from publisher.schedulers import Config
from publisher.sources.formats.blueprint import Blueprint

# Where ComfyUI's checkpoints keep each text encoder.
_COMFY_ROOT = re.compile(r"text_encoders\.\w+\.(transformer\.)?")
# The tensors of CLIP, T5 and Qwen3 that show the encoder's width, each with the axis that has it.
_WIDTHS = {
    "text_model.final_layer_norm.weight": 0,
    "text_model.embeddings.token_embedding.weight": 1,
    "shared.weight": 1,
    "encoder.final_layer_norm.weight": 0,
    "model.embed_tokens.weight": 1,
}
_OWN_PREFIXES: dict[str, tuple[str, ...]] = {
    "clip_text": ("text_model.",),
    "t5_text": ("shared.", "encoder."),
    "qwen3_text": ("model.",),
}
_PROJECTION = "text_projection.weight"


def width_in(config: Config, class_name: str) -> int:
    """The width of the hidden states that an encoder's config describes."""
    settings = kind_of(class_name).settings(config)
    return int(getattr(settings, "d_model", None) or settings.hidden_size)


def _width_of(tensors: Tensors, class_name: str) -> int | None:
    """None if they are not an encoder of this class."""
    own = (name for name in _WIDTHS if name.startswith(_OWN_PREFIXES[kind_of(class_name).folder]))
    return next(filter(None, (size_of(tensors, name, _WIDTHS[name]) for name in own)), None)


def _open_clip(stored: Tensors, class_name: str, config: Config) -> Tensors:
    tensors = clip_names.open_clip_tensors(stored)
    if class_name != PROJECTING_CLIP:
        # SD2's files hold a last layer that the model never uses.
        layers = config.get("num_hidden_layers", 12)
        tensors = clip_names.without_layers(tensors, range(layers, layers + 1))
    return clip_names.for_clip_class(tensors, class_name)


def clip_at(stored: Tensors, position: int, class_name: str, config: Config) -> Tensors:
    """The first or the second text encoder of a checkpoint that has a UNet."""
    inside = under(stored, *["cond_stage_model."] * (position == 0), f"conditioner.embedders.{position}.")
    candidates = [
        kind_of(class_name).rename(under(inside, "transformer."), config, class_name),
        _open_clip(under(inside, "model."), class_name, config),
    ]
    # A merge of two families carries both kinds of encoder, and the config says which is meant.
    width = config.get("hidden_size")
    return max(candidates, key=lambda found: (_width_of(found, class_name) == width, len(found)))


def encoders_by_width(stored: Tensors, class_name: str, config: Config) -> dict[int, Tensors]:
    """Each encoder of this class that the file holds."""
    roots = sorted({match[0] for match in map(_COMFY_ROOT.match, stored) if match})
    parts = [under(stored, root) for root in roots] or [stored]
    found = [kind_of(class_name).rename(part, config, class_name) for part in parts]
    if TOKENIZER_CLASS[class_name] == CLIP_TOKENIZER:
        found += [_open_clip(stored, class_name, config)] if "ln_final.weight" in stored else []
        found += [clip_at(stored, position, class_name, config) for position in (0, 1)]
    return {width: tensors for tensors in found if (width := _width_of(tensors, class_name))}


def text_encoder_in(
    stored: Tensors, fingerprint: str, name: str, blueprint: Blueprint, *, has_own_config: bool = False
) -> Network | None:
    """The file's encoder that fits the blueprint's slot of this name, if it holds one."""
    class_name, config = blueprint.class_of(name), blueprint.configs[name]
    tensors = encoders_by_width(stored, class_name, config).get(width_in(config, class_name))
    if tensors is None:
        return None
    encoder = Network(class_name, config, tensors, key_of(fingerprint, name, has_own_config))
    return with_projection(encoder, name, blueprint, keeps_own=has_own_config)


def with_projection(encoder: Network, name: str, blueprint: Blueprint, *, keeps_own: bool) -> Network:
    """Stable Diffusion 3's own code takes its first CLIP's embedding unprojected, whatever a file holds.

    diffusers' class always projects it, so that CLIP gets the identity.
    """
    is_unprojected = blueprint.pipelines.matches_flow and name == TEXT_ENCODER.name
    if (
        not is_unprojected
        or encoder.class_name != PROJECTING_CLIP
        or (keeps_own and _PROJECTION in encoder.tensors)
    ):
        return encoder
    width = width_in(encoder.config, encoder.class_name)
    identity = StoredTensor((width, width), partial(np.eye, width, dtype=np.float32))
    return replace(
        encoder,
        tensors={**encoder.tensors, _PROJECTION: identity},
        fingerprint=key_of(encoder.fingerprint, "identity"),
    )
