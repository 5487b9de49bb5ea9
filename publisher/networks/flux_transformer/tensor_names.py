"""FLUX.1's transformer under the names of Black Forest Labs' code, and the config that a file implies."""

from collections.abc import Callable

from publisher.checkpoint import Tensors
from publisher.networks.flux_transformer.fields import FluxFields, PackedTransformerFields
from publisher.networks.original_names import (
    FINAL_MODULATION,
    Counterpart,
    Counterparts,
    block_count,
    listed,
    under_current_names,
)
from publisher.networks.tensor_views import size_of
from publisher.schedulers import Config

# FLUX.2 has these too.
_ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer.linear": "proj_out"}
_JOINT_ATTENTION = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
}
_SINGLE_NORMS = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}

_EMBEDDERS = {
    "time_in": "time_text_embed.timestep_embedder",
    "vector_in": "time_text_embed.text_embedder",
    "guidance_in": "time_text_embed.guidance_embedder",
}
_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
}
# The feed-forward layer is four times as wide as attention.
_LINEAR1_SHARES = (1, 1, 1, 4)


def flux_counterparts(
    fields: PackedTransformerFields, embedders: dict[str, str], double: dict[str, str], single: dict[str, str]
) -> Counterparts:
    """What FLUX.1 and FLUX.2 share, with the embedders and the modules of each block that are one's own."""
    table = listed(_ENDS) | {"final_layer.adaLN_modulation.1": FINAL_MODULATION}
    for original, current in embedders.items():
        table |= listed({".in_layer": ".linear_1", ".out_layer": ".linear_2"}, original, current)
    for at in range(fields.num_layers):
        table |= listed(_JOINT_ATTENTION | double, f"double_blocks.{at}.", f"transformer_blocks.{at}.")
    for at in range(fields.num_single_layers):
        table |= listed(_SINGLE_NORMS | single, f"single_blocks.{at}.", f"single_transformer_blocks.{at}.")
    return table


def counterparts(fields: PackedTransformerFields) -> Counterparts:
    return {
        name: Counterpart(each.modules, _LINEAR1_SHARES) if name.endswith(".linear1") else each
        for name, each in flux_counterparts(fields, _EMBEDDERS, _DOUBLE, _SINGLE).items()
    }


def flux_config_of(
    stored: Tensors, counterparts_of: Callable[[PackedTransformerFields], Counterparts]
) -> tuple[Config, Tensors]:
    """The fields that FLUX.1's and FLUX.2's tensors both imply, and those tensors under diffusers' names."""
    config: Config = {
        "num_layers": block_count(stored, "double_blocks", "transformer_blocks"),
        "num_single_layers": block_count(stored, "single_blocks", "single_transformer_blocks"),
    }
    tensors = under_current_names(stored, counterparts_of(FluxFields.model_construct(**config)))
    return config | {
        "in_channels": size_of(tensors, "x_embedder.weight", 1),
        "joint_attention_dim": size_of(tensors, "context_embedder.weight", 1),
        "guidance_embeds": any(".guidance_embedder." in name for name in tensors),
    }, tensors


def config_of(stored: Tensors) -> Config | None:
    config, tensors = flux_config_of(stored, counterparts)
    pooled = size_of(tensors, f"{_EMBEDDERS['vector_in']}.linear_1.weight", 1)
    is_flux = pooled and config["in_channels"] and config["num_single_layers"]
    return config | {"pooled_projection_dim": pooled} if is_flux else None


def flux_tensors(stored: Tensors, config: Config) -> Tensors:
    return under_current_names(stored, counterparts(FluxFields.model_construct(**config)))
