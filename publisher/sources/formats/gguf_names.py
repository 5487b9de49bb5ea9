"""The names and shapes that a GGUF file's tensors had before it was made."""

import re

from publisher.errors import SourceError
from publisher.sources.formats.tensors import WeightsFile

_T5_LAYERS = {
    **{f"attn_{part}": f"0.SelfAttention.{part}" for part in "qkvo"},
    "attn_rel_b": "0.SelfAttention.relative_attention_bias",
    "attn_norm": "0.layer_norm",
    "ffn_gate": "1.DenseReluDense.wi_0",
    "ffn_up": "1.DenseReluDense.wi_1",
    "ffn_down": "1.DenseReluDense.wo",
    "ffn_norm": "1.layer_norm",
}
_T5 = {
    "token_embd": "shared",
    "enc.output_norm": "encoder.final_layer_norm",
    **{f"enc.blk.#.{theirs}": f"encoder.block.#.layer.{plain}" for theirs, plain in _T5_LAYERS.items()},
}
_QWEN3_LAYERS = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_QWEN3 = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    **{f"blk.#.{theirs}": f"model.layers.#.{plain}" for theirs, plain in _QWEN3_LAYERS.items()},
}
# For each of llama.cpp's architectures, transformers' name for each module. `#` is a layer's number.
_MODULES = {"t5": _T5, "t5encoder": _T5, "qwen3": _QWEN3}
# What only a model that writes text needs.
_UNREAD = ("dec.", "output.")
# GGUF does not keep a first axis of size 1. These have one, and this many axes in all.
_RANKS = {"x_pad_token": 2, "cap_pad_token": 2, "pos_embed": 3}


def plain_name(file: WeightsFile, architecture: str, name: str) -> str | None:
    """None for a tensor that no text encoder has. Only llama.cpp renames, and denoisers keep their names."""
    if architecture not in _MODULES:
        if name == "token_embd.weight":
            raise SourceError(
                f"{file.label} is a language model of the kind {architecture[:40]}. "
                "Only T5 and Qwen3 are read as text encoders."
            )
        return name
    if name.startswith(_UNREAD):
        return None
    module, _, parameter = name.rpartition(".")
    number = re.search(r"(?<=blk\.)\d+", module)
    layer = number[0] if number else "#"
    plain = _MODULES[architecture].get(module.replace(layer, "#", 1))
    return f"{plain.replace('#', layer)}.{parameter}" if plain else name


def plain_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (_RANKS.get(name.rpartition(".")[2], 0) - len(shape)) + shape
