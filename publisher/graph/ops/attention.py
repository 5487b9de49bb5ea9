"""Scaled dot-product attention and rotary position embeddings, each as one fused operator."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import BOOL, FP16, FP32
from publisher.graph.expansions import MASKED
from publisher.graph.ops.elementwise import where
from publisher.graph.ops.indexing import slice_along
from publisher.graph.ops.views import expand, reshape
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.sizes import Extent
from publisher.graph.tracing.tracer import Tracer

# From [batch, heads, length, head size] to [batch, length, heads, head size], and back.
_SWAP = (0, 2, 1, 3)
# A causal mask grows with the square of its length. A longer one is made at run time.
_LONGEST_STORED_MASK = 512


def _causal_mask(tracer: Tracer, length: Extent, longest: int, dtype: ir.DataType) -> Operand:
    square = tracer.numbers(np.triu(np.full((1, 1, longest, longest), MASKED), 1), dtype)
    mask = tracer.result(square, (1, 1, longest, longest))
    return slice_along(tracer, slice_along(tracer, mask, 2, 0, length), 3, 0, length)


def attention(
    tracer: Tracer,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Operand:
    if query.rank != 4 or key.shape != value.shape or key.resized(2, query.shape[2]) != query.shape:
        raise UnsupportedError("attention whose queries, keys and values differ in batch, heads or head size")
    batch, length, heads, head = query.shape[0], query.shape[2], query.fixed_size(1), query.fixed_size(3)
    if is_causal and (attn_mask is not None or key.shape[2] != length):
        raise UnsupportedError("causal attention with a mask, or with more or fewer keys than queries")
    if attn_mask is not None and attn_mask.dtype == BOOL:
        attn_mask = where(tracer, attn_mask, 0.0, MASKED)
    dtype = tracer.promoted(query, key, value, 0 if attn_mask is None else attn_mask)
    # diffusers' attention has this setting, which its processor for torch's kernel does not pass on.
    if getattr(tracer.module, "upcast_attention", False) and dtype == FP16:
        dtype = FP32
        tracer.safeguards.add("Attention is computed in fp32, as its scores can pass the end of fp16.")

    attributes: dict[str, Any] = {"num_heads": heads}
    if scale == 0:
        raise UnsupportedError("attention with a scale of 0")
    if scale is not None and not math.isclose(scale, head**-0.5):
        attributes["scale"] = float(scale)
    if limit := tracer.target.largest_scores:
        row = tracer.sizes.planned(batch * heads * key.shape[2]) * int(dtype.itemsize)
        # Only the operator's definition has this attribute, so the target must not have its kernel.
        attributes["runs"] = math.ceil(tracer.sizes.planned(length) / max(limit // row, 1))
    longest = tracer.sizes.largest(length)
    if is_causal and longest and longest <= _LONGEST_STORED_MASK and "CausalAttention" not in tracer.fused:
        attn_mask = _causal_mask(tracer, length, longest, dtype)
    elif is_causal:
        attributes["unidirectional"] = 1

    inputs: list[ir.Value | None] = [
        tracer.value(reshape(tracer, part.permuted(*_SWAP), (batch, part.shape[2], heads * head)), dtype)
        for part in (query, key, value)
    ]
    if attn_mask is not None:
        # The kernels broadcast a mask over the heads at most, and DirectML's does not even do that.
        if "AttentionBias" in tracer.fused:
            mask_heads = -1 if "BiasForAllHeads" in tracer.fused else heads
            attn_mask = expand(tracer, attn_mask, (batch, mask_heads, length, key.shape[2]))
        inputs += [None, None, tracer.value(attn_mask, dtype)]
    attended = tracer.result(
        tracer.op("ms.MultiHeadAttention", *inputs, **attributes), (batch, length, heads * head)
    )
    return reshape(tracer, attended, (batch, length, heads, head)).permuted(*_SWAP)


def rotate(
    tracer: Tracer, x: Operand, positions: Operand, cos: Operand, sin: Operand, interleaved: bool
) -> Operand:
    """`x` is [batch, length, heads, head size], and `positions` has each token's row in `cos` and `sin`."""
    flat = reshape(tracer, x, (*x.shape[:2], -1))
    tables = (tracer.value(table, x.dtype) for table in (cos, sin))
    value = tracer.op(
        "ms.RotaryEmbedding",
        tracer.value(flat),
        tracer.value(positions),
        *tables,
        interleaved=int(interleaved),
    )
    return reshape(tracer, tracer.result(value, flat.shape), x.shape)
