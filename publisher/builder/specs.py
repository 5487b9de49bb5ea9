"""Which graphs a variant has, and what each is traced from."""

from typing import Any

import numpy as np

from publisher.checkpoint import Checkpoint, Network
from publisher.errors import BuildError
from publisher.families.components import NETWORK_OF
from publisher.recipe.spec import Recipe, Variant
from publisher.template import EVERY_MODULE, LARGEST_DIVISOR, GraphSpec

_DIVISORS = (LARGEST_DIVISOR, 64, 32, 16, 8)
# Eight times the smallest normal fp16 number.
_SMALLEST_TYPICAL_WEIGHT = 2**-11
# These say how a config was saved, and nothing about the network.
_BOOKKEEPING = {"architectures", "dtype", "torch_dtype", "transformers_version"}


def _without_bookkeeping(config: dict[str, Any]) -> dict[str, Any]:
    """What is left is the same for all checkpoints of one architecture, which then share a template."""
    return {
        key: _without_bookkeeping(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith("_") and key not in _BOOKKEEPING
    }


def components_of(recipe: Recipe, checkpoint: Checkpoint) -> list[str]:
    present = [name for name, network in NETWORK_OF.items() if network in checkpoint.networks]
    if absent := set(recipe.components or ()) - set(present):
        raise BuildError(f"`components` names {', '.join(sorted(absent))}, which the source does not have.")
    return [name for name in present if recipe.components is None or name in recipe.components]


def _pooled_width(checkpoint: Checkpoint) -> int:
    """Of SDXL's `text_embeds`, which the UNet's config gives only as a sum with the time ids."""
    if encoder := checkpoint.networks.get("text_encoder_2"):
        return int(encoder.config.get("projection_dim", 512))
    config = checkpoint.networks["unet"].config
    time_ids = 5 if (checkpoint.index or {}).get("requires_aesthetics_score") else 6
    return int(config["projection_class_embeddings_input_dim"] - time_ids * config["addition_time_embed_dim"])


def _residual_divisor(vae: Network, component: str) -> int:
    """As much room as the weights can give before they turn subnormal, which some GPUs flush to zero.

    Activations grow with the weights: SDXL's gets 128 for a peak of 400,000, and SD1.5's 32 for 2,000.
    """
    tensor = vae.tensors.get(f"{component.removeprefix('vae_')}.mid_block.resnets.0.conv2.weight")
    typical = float(np.median(np.abs(tensor.read().reshape(-1)[::7].astype(np.float32)))) if tensor else 0
    return next(
        (divisor for divisor in _DIVISORS if typical / divisor >= _SMALLEST_TYPICAL_WEIGHT), _DIVISORS[-1]
    )


def graph_spec(checkpoint: Checkpoint, variant: Variant, component: str) -> GraphSpec:
    """Holds nothing that the graph does not depend on, so that templates are shared widely."""
    network = checkpoint.networks[NETWORK_OF[component]]
    precision = variant.precision_of(component)
    settings: dict[str, Any] = {}
    if component.startswith("text_encoder"):
        settings["prompt_length"] = network.config.get("max_position_embeddings", 77)
        settings["hidden_states"] = "XL" in (checkpoint.index or {}).get("_class_name", "")
    else:
        settings["size"] = variant.size
        if vae := checkpoint.networks.get("vae"):
            settings["scale"] = 2 ** (len(vae.config.get("block_out_channels", [0])) - 1)
    if component == "unet" and network.config.get("addition_embed_type") == "text_time":
        settings["pooled_width"] = _pooled_width(checkpoint)
    if precision != "fp32":
        patterns = (pattern.partition(".") for pattern in variant.keep_fp32)
        settings["keep_fp32"] = tuple(
            module or EVERY_MODULE for name, _, module in patterns if name == component
        )
    if precision == "fp16" and NETWORK_OF[component] == "vae":
        settings["residual_divisor"] = _residual_divisor(network, component)
    return GraphSpec(
        component=component,
        class_name=network.class_name,
        config=_without_bookkeeping(network.config),
        precision=precision,
        io_precision="fp16" if variant.precision == "fp16" and not variant.fp32_io else "fp32",
        target=variant.target,
        opset=variant.opset,
        batch=variant.batch,
        **settings,
    )
