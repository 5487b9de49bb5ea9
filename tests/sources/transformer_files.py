"""Writes the narrow transformer pipelines as the single files that people have."""

import json

import torch

from publisher.networks.original_names import original_modules
from tests.sources.support import original_vae, weights_in


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def original_transformer(pipeline):
    """Its tensors under the original names. A test holds these against diffusers' own converters."""
    config, tensors = config_in(pipeline / "transformer"), weights_in(pipeline / "transformer")
    original = {}
    for module, counterpart in original_modules(config["_class_name"], config).items():
        for part in ("weight", "bias"):
            if f"{counterpart.modules[0]}.{part}" in tensors:
                joined = torch.cat([tensors.pop(f"{each}.{part}") for each in counterpart.modules])
                name = f"{module}.{'scale' if module.endswith(('query_norm', 'key_norm')) else part}"
                original[name] = torch.cat(joined.chunk(2)[::-1]) if counterpart.swaps_halves else joined
    return original | {name.replace("pos_embed.pos_embed", "pos_embed"): t for name, t in tensors.items()}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def original_ae(pipeline):
    """As Black Forest Labs save it."""
    inside = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    return {
        inside.get(name.split(".")[0], "") + name: t for name, t in original_vae(pipeline / "vae").items()
    }


def comfy_checkpoint(pipeline):
    """All the networks in one file, as ComfyUI saves them."""
    tensors = prefixed("model.diffusion_model.", original_transformer(pipeline))
    tensors |= prefixed("vae.", original_ae(pipeline))
    clips = iter(("clip_l", "clip_g"))
    for folder in sorted(pipeline.glob("text_encoder*")):
        root = {"t5": "t5xxl", "qwen3": "qwen3_4b"}.get(config_in(folder)["model_type"]) or next(clips)
        tensors |= prefixed(f"text_encoders.{root}.transformer.", weights_in(folder))
        tensors[f"text_encoders.{root}.logit_scale"] = torch.tensor(4.6)
    return tensors
