"""A VAE's tensors under the names of the original code and of older diffusers."""

from collections.abc import Mapping
from typing import Any

from publisher.checkpoint import Tensors
from publisher.networks.tensor_views import as_linear, with_prefix_replaced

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
# Tensors that files hold beside a network's own, and that drawing never needs.
_VAE_TRAINING = ("loss.", "model_ema.", "discriminator.", "global_step", "epoch", "bn.num_batches")


def vae_tensors(stored: Tensors, config: Mapping[str, Any]) -> Tensors:
    """From the original names, diffusers' old or current ones, or a mixture. Training leftovers go."""
    levels = len(config.get("block_out_channels", ()))
    # FLUX.2's own code keeps these two inside the halves.
    prefixes = {"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}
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
