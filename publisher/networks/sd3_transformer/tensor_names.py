"""SD3's transformer under the names of Stability's code, and the config that a file implies."""

from dataclasses import replace

from publisher.checkpoint import Tensors
from publisher.networks.original_names import (
    FINAL_MODULATION,
    Counterparts,
    block_count,
    listed,
    under_current_names,
)
from publisher.networks.sd3_transformer.fields import Sd3Fields
from publisher.networks.tensor_views import reshaped, size_of
from publisher.schedulers import Config

_ENDS = {
    "x_embedder.proj": "pos_embed.proj",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
_ATTENTION = {"qkv": "to_q to_k to_v", "ln_q": "norm_q", "ln_k": "norm_k", "proj": "to_out.0"}
_BLOCK = {
    "x_block.adaLN_modulation.1": "norm1.linear",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    "context_block.attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "context_block.attn.ln_q": "attn.norm_added_q",
    "context_block.attn.ln_k": "attn.norm_added_k",
    "context_block.attn.proj": "attn.to_add_out",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
}


def counterparts(fields: Sd3Fields) -> Counterparts:
    table = listed(_ENDS) | {"final_layer.adaLN_modulation.1": FINAL_MODULATION}
    for at in range(fields.num_layers):
        original, current = f"joint_blocks.{at}.", f"transformer_blocks.{at}."
        table |= listed(_BLOCK, original, current)
        for name in ("attn", "attn2"):
            table |= listed(_ATTENTION, f"{original}x_block.{name}.", f"{current}{name}.")
    # The last block only shifts and scales the text, as the final layer does the picture.
    last = f"joint_blocks.{fields.num_layers - 1}.context_block.adaLN_modulation.1"
    return table | ({last: replace(table[last], swaps_halves=True)} if last in table else {})


def sd3_tensors(stored: Tensors, config: Config) -> Tensors:
    tensors = under_current_names(stored, counterparts(Sd3Fields.model_construct(**config)))
    if table := tensors.pop("pos_embed", None):
        # GGUF drops a leading axis of size 1.
        tensors["pos_embed.pos_embed"] = (
            reshaped(table, (1, *table.shape)) if len(table.shape) == 2 else table
        )
    return tensors


def config_of(stored: Tensors) -> Config | None:
    layers = block_count(stored, "joint_blocks", "transformer_blocks")
    tensors = sd3_tensors(stored, {"num_layers": layers})
    if not {"pos_embed.proj.weight", "transformer_blocks.0.attn.add_q_proj.weight"} <= tensors.keys():
        return None
    return {
        "num_layers": layers,
        "dual_attention_layers": [
            at for at in range(layers) if f"transformer_blocks.{at}.attn2.to_q.weight" in tensors
        ],
        "qk_norm": "rms_norm" if "transformer_blocks.0.attn.norm_q.weight" in tensors else None,
        "in_channels": size_of(tensors, "pos_embed.proj.weight", 1),
        "joint_attention_dim": size_of(tensors, "context_embedder.weight", 1),
    }
