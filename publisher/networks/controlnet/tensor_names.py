"""A ControlNet in a single file: its tensors under diffusers' names, and the config that they imply."""

import re
from itertools import count, takewhile

from publisher.checkpoint import Tensors
from publisher.networks.tensor_views import with_prefix_replaced
from publisher.networks.unet.fields import UnetFields, residual_names
from publisher.networks.unet.tensor_names import unet_tensors
from publisher.schedulers import Config

# The layers that training starts from zero.
ZERO_LAYERS = re.compile(
    r"zero_convs|middle_block_out|input_hint_block\.14|controlnet_(down_blocks|mid_block|cond_embedding\.conv_out)"
)
# A ControlNet starts as a copy of its UNet's first half.
_COPIED_FIELDS = (
    *("act_fn", "addition_embed_type", "addition_time_embed_dim", "attention_head_dim", "block_out_channels"),
    *("cross_attention_dim", "downsample_padding", "flip_sin_to_cos", "freq_shift", "layers_per_block"),
    *("mid_block_scale_factor", "norm_eps", "norm_num_groups", "only_cross_attention", "upcast_attention"),
    *("projection_class_embeddings_input_dim", "resnet_time_scale_shift", "use_linear_projection"),
)
_EMBEDDING = "controlnet_cond_embedding"


def controlnet_tensors(stored: Tensors, unet: Config) -> Tensors:
    """From the original code's names, or diffusers' own. `unet` is the config of the UNet that it steers."""
    hints = [name for name in stored if re.fullmatch(r"input_hint_block\.\d+\.weight", name)]
    layers = ["conv_in", *(f"blocks.{at}" for at in range(len(hints) - 2)), "conv_out"]
    fields = UnetFields.model_construct(**unet)
    prefixes = {
        "middle_block_out.0": "controlnet_mid_block",
        # An activation stands between each two.
        **{f"input_hint_block.{2 * at}": f"{_EMBEDDING}.{layer}" for at, layer in enumerate(layers)},
        **{f"zero_convs.{at}.0": f"controlnet_down_blocks.{at}" for at in range(len(residual_names(fields)))},
    }
    renamed = {with_prefix_replaced(name, prefixes): tensor for name, tensor in stored.items()}
    return unet_tensors(renamed, dict(fields))


def implied_config(tensors: Tensors, unet: Config) -> Config:
    """The UNet's settings, with the sizes that the tensors give. Small ControlNets have no attention."""

    def depth(block: str) -> int:
        names = (f"{block}.attentions.0.transformer_blocks.{at}.norm1.weight" for at in count())
        return len(list(takewhile(tensors.__contains__, names)))

    def size(layer: str, axis: int) -> int | None:
        tensor = tensors.get(f"{layer}.weight")
        return tensor.shape[axis] if tensor and len(tensor.shape) > axis else None

    depths = [
        depth(f"down_blocks.{level}")
        for level in range(len(UnetFields.model_construct(**unet).block_out_channels))
    ]
    widths = takewhile(bool, (size(f"{_EMBEDDING}.blocks.{at}", 0) for at in count(1, 2)))
    contexts = (name.removesuffix(".weight") for name in tensors if name.endswith(".attn2.to_k.weight"))
    config = {name: unet[name] for name in _COPIED_FIELDS if name in unet} | {
        "in_channels": size("conv_in", 1),
        "conditioning_channels": size(f"{_EMBEDDING}.conv_in", 1),
        "conditioning_embedding_out_channels": [size(f"{_EMBEDDING}.conv_in", 0), *widths],
        "down_block_types": ["CrossAttnDownBlock2D" if each else "DownBlock2D" for each in depths],
        "mid_block_type": "UNetMidBlock2DCrossAttn" if depth("mid_block") else "UNetMidBlock2D",
        # The middle block has the last level's depth.
        "transformer_layers_per_block": [*depths[:-1], depths[-1] or depth("mid_block")],
    }
    context = next(contexts, None)
    return config | {"cross_attention_dim": size(context, 1)} if context else config
