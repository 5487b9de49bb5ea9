"""Z-Image's transformer on whole batches, made of its own layers.

diffusers' `forward` takes lists, loops over them and multiplies complex numbers, none of which can be traced.
The checks hold this against that one.
"""

from typing import Any

import torch
import torch.nn.functional as F

from publisher.networks.input_sizes import places
from publisher.networks.rotary_positions import Tables, rotary_tables, rotated

# The key of the layers for patches of 2x2 latents and one frame.
_PATCHES = "2-1"


class RotatingProcessor:
    """Its `freqs_cis` are the tables of rotation, and each token's row in them."""

    def __call__(
        self,
        attn: Any,
        x: torch.Tensor,
        encoder_hidden_states: None,
        attention_mask: torch.Tensor | None,
        freqs_cis: tuple[Tables, torch.Tensor],
    ) -> Any:
        query, key, value = (
            layer(x).unflatten(-1, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v)
        )
        query, key = (
            rotated(norm(part) if norm else part, *freqs_cis, interleaved=True)
            for norm, part in ((attn.norm_q, query), (attn.norm_k, key))
        )
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attention_mask
        )
        return attn.to_out[0](attended.transpose(1, 2).flatten(2))


def _rotation(module: Any, ids: torch.Tensor) -> tuple[Tables, torch.Tensor]:
    batch, length, axes = ids.shape
    rows = torch.arange(batch * length).reshape(batch, length)
    return rotary_tables(ids.reshape(-1, axes), module.axes_dims, module.rope_theta), rows


def _through(
    layers: Any, x: Any, attended: torch.Tensor | None, rotation: Any, time: torch.Tensor | None
) -> Any:
    """`attended` is above 0 for the tokens that attention reads."""
    mask = None if attended is None else attended.float()[:, None, None, :] > 0
    for layer in layers:
        x = layer(x, mask, rotation, time)
    return x


def denoise(
    module: Any,
    hidden_states: torch.Tensor,
    timestep: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_attention_mask: torch.Tensor,
    txt_ids: torch.Tensor,
    img_ids: torch.Tensor,
) -> dict[str, torch.Tensor]:
    batch, channels, height, width = hidden_states.shape
    rows, columns = height // 2, width // 2
    time = module.t_embedder(timestep * module.t_scale)

    patches = (
        hidden_states.permute(0, 2, 3, 1).reshape(batch * rows, 2, columns, 2 * channels).transpose(1, 2)
    )
    picture = module.all_x_embedder[_PATCHES](patches.reshape(batch, rows * columns, 4 * channels))
    picture = torch.cat([picture, module.x_pad_token.expand(batch, 1, -1)], dim=1)
    picture = picture.index_select(1, places(img_ids.shape[1]).clamp(max=rows * columns))
    picture = _through(module.noise_refiner, picture, None, _rotation(module, img_ids), time)

    caption = module.cap_embedder(encoder_hidden_states)
    caption = torch.where(encoder_attention_mask[..., None] < 0, module.cap_pad_token, caption)
    caption = _through(module.context_refiner, caption, txt_ids[..., 0], _rotation(module, txt_ids), None)

    attended = torch.cat([img_ids[..., 0] + 1, txt_ids[..., 0]], dim=1)
    rotation = _rotation(module, torch.cat([img_ids, txt_ids], dim=1))
    tokens = _through(module.layers, torch.cat([picture, caption], dim=1), attended, rotation, time)

    tokens = module.all_final_layer[_PATCHES](tokens.index_select(1, torch.arange(rows * columns)), c=time)
    patches = tokens.reshape(batch * rows, columns, 2, 2 * channels).transpose(1, 2)
    return {"out_hidden_states": patches.reshape(batch, height, width, channels).permute(0, 3, 1, 2)}
