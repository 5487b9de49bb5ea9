"""Attention, emitted as one MultiHeadAttention in the form that the target runs best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import FP16, FP32, Size
from publisher.graph.expansions import MASKED
from publisher.graph.layers import project
from publisher.graph.traced import CHANNELS_LAST, Traced
from publisher.graph.tracer import Layer, Tracer
from publisher.template import Weight

# Packed inputs reach only the fp16 kernels, which take head sizes in multiples of 8 up to this.
LARGEST_PACKED_HEAD = 256


def _packed(tracer: Tracer, x: Traced, projections: Sequence[Any], heads: int) -> ir.Value:
    """Several projections of x in one product, as [batch, length, heads, projection, head size]."""
    width = projections[0].in_features
    matrices = [tracer.weights[projection.weight].reshape(heads, 1, -1, width) for projection in projections]
    together = project(tracer, x, Weight.concat(matrices, axis=1).reshape(-1, width), None)
    return together.reshape(*x.shape[:2], heads, len(projections), matrices[0].shape[2]).value


def _causal_bias(tracer: Tracer, batch: Size, heads: int, length: Size, dtype: ir.DataType) -> ir.Value:
    longest = tracer.spec.prompt_length
    bias = tracer.constant(np.triu(np.full((1, 1, longest, longest), MASKED, dtype.numpy()), 1))
    if length != longest:
        ends = tracer.shape_tensor([length, length])
        bias = tracer.op("Slice", bias, tracer.ints(0, 0), ends, tracer.ints(2, 3))
    if "AttentionBias" in tracer.fused:
        # DirectML's kernel does not broadcast the bias.
        bias = tracer.op("Expand", bias, tracer.shape_tensor([batch, heads, 1, 1]))
    return bias


def _pad_heads(tracer: Tracer, projections: Sequence[Any], to_out: Any, heads: int, size: int) -> None:
    """Zeros at the end of each head change no score and no result."""
    weights = tracer.weights
    for projection in projections:
        for parameter in projection.parameters():
            rest = parameter.shape[1:]
            weights[parameter] = weights[parameter].reshape(heads, -1, *rest).pad(1, size).reshape(-1, *rest)
    rows = to_out.out_features
    weights[to_out.weight] = weights[to_out.weight].reshape(rows, heads, -1).pad(2, size).reshape(rows, -1)


def attend(
    tracer: Tracer,
    x: Traced,
    context: Traced,
    projections: Sequence[Any],
    to_out: Any,
    heads: int,
    *,
    causal: bool = False,
    upcast: bool = False,
) -> Traced:
    """`projections` are the query, key and value layers."""
    to_query, to_key, to_value = projections
    head = padded = to_query.out_features // heads
    dtype = FP32 if upcast or tracer.keeps_fp32(*projections) else tracer.dtype
    if upcast and tracer.dtype == FP16:
        tracer.safeguards.add("Attention is computed in fp32, as its scores can pass the end of fp16.")
    attributes: dict[str, float] = {"num_heads": heads}
    while dtype == FP16 and padded in tracer.target.faulty_heads:
        padded += 8
    if padded != head:
        # Tensor cores work in whole tiles, so a round size costs no more than the nearest sound one.
        padded += -padded % 64
        _pad_heads(tracer, projections, to_out, heads, padded)
        attributes["scale"] = head**-0.5
    packs = (
        "PackedAttention" in tracer.fused
        and dtype == FP16
        and to_query.bias is None
        and padded % 8 == 0
        and padded <= LARGEST_PACKED_HEAD
    )
    inputs: list[ir.Value | None]
    if packs and context is x:
        inputs = [_packed(tracer, x, projections, heads)]
    elif packs:
        inputs = [to_query(x).value, _packed(tracer, context, projections[1:], heads)]
    else:
        inputs = [part.cast(dtype).value for part in (to_query(x), to_key(context), to_value(context))]

    if causal and "CausalAttention" in tracer.fused:
        attributes["unidirectional"] = 1
    elif causal:
        inputs += [None, None, _causal_bias(tracer, x.shape[0], heads, x.shape[1], dtype)]
    (attended,) = tracer.node("ms.MultiHeadAttention", inputs, 1, **attributes)
    return to_out(tracer.wrap(attended, (*x.shape[:2], heads * padded)))  # type: ignore[no-any-return]


def diffusers_attention(
    tracer: Tracer, module: Any, x: Traced, encoder_hidden_states: Traced | None = None, **unused: Any
) -> Traced:
    """In a transformer block x is a sequence. In the VAE it is an image, normalized here and added back."""
    for part in ("spatial_norm", "norm_cross", "norm_q", "norm_k", "added_kv_proj_dim"):
        if getattr(module, part) is not None:
            raise tracer.unsupported(f"attention with {part}")
    tokens = x if module.group_norm is None else module.group_norm(x)
    if x.ndim == 4:
        batch, channels, height, width = x.shape
        tokens = tokens.permute(*CHANNELS_LAST).reshape(batch, height * width, channels)
    projections = (module.to_q, module.to_k, module.to_v)
    context = tokens if encoder_hidden_states is None else encoder_hidden_states
    result = attend(
        tracer,
        tokens,
        context,
        projections,
        module.to_out[0],
        module.heads,
        upcast=bool(module.upcast_attention),
    )
    if x.ndim == 4:
        result = result.reshape(batch, height, width, channels).permute(0, 3, 1, 2)
    if module.residual_connection:
        result = x + result
    return result / float(module.rescale_output_factor)


def clip_attention(
    tracer: Tracer, module: Any, hidden_states: Traced, attention_mask: None, is_causal: bool = False
) -> tuple[Traced, None]:
    projections = (module.q_proj, module.k_proj, module.v_proj)
    attended = attend(
        tracer, hidden_states, hidden_states, projections, module.out_proj, module.num_heads, causal=is_causal
    )
    return attended, None


ATTENTION_LAYERS: dict[str, Layer] = {"Attention": diffusers_attention, "CLIPAttention": clip_attention}
