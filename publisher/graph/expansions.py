"""Each fused operator's definition in standard operators.

The build uses these for what a target or an opset lacks, and the checks to run a GPU's graph on the CPU.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import FP32, RMS_NORM, Dim, Emitter, Size, dtype_of, sizes_of

# Low enough for softmax to give 0, and far from fp16's end.
MASKED = -10_000.0
# Transposing a larger kernel takes longer than convolving with it, and would be most of a UNet's check.
_LARGEST_TRANSPOSED_KERNEL = 3 * 10**6
# A WebGPU shader can count on eight buffers, of which the result takes one.
_MOST_JOINED = 7

Values = Sequence[ir.Value | None]


def _swish(emit: Emitter, x: ir.Value, alpha: float) -> ir.Value:
    gate = x if alpha == 1 else emit.elementwise("Mul", x, emit.scalar(alpha, x))
    return emit.elementwise("Mul", x, emit.elementwise("Sigmoid", gate))


def quick_gelu(emit: Emitter, x: ir.Value, *, alpha: float = 1.702) -> Values:
    return [_swish(emit, x, alpha)]


def gelu(emit: Emitter, x: ir.Value) -> Values:
    # In the order that onnxruntime, OpenVINO and TensorRT recognize and fuse again.
    erf = emit.elementwise("Erf", emit.elementwise("Div", x, emit.scalar(math.sqrt(2), x)))
    doubled = emit.elementwise("Mul", x, emit.elementwise("Add", erf, emit.scalar(1, x)))
    return [emit.elementwise("Mul", doubled, emit.scalar(0.5, x))]


def fast_gelu(emit: Emitter, x: ir.Value) -> Values:
    """GELU by its tanh approximation. The cube in it passes the end of fp16 from 41 on."""
    wide = emit.cast(x, FP32)
    squared = emit.elementwise("Mul", emit.elementwise("Mul", wide, wide), emit.scalar(0.044715, wide))
    cubic = emit.elementwise("Mul", wide, emit.elementwise("Add", squared, emit.scalar(1, wide)))
    gate = emit.elementwise(
        "Sigmoid", emit.elementwise("Mul", cubic, emit.scalar(math.sqrt(8 / math.pi), wide))
    )
    return [emit.elementwise("Mul", x, emit.cast(gate, dtype_of(x)))]


def bias_split_gelu(emit: Emitter, x: ir.Value, bias: ir.Value) -> Values:
    signal, gate = emit.split(emit.elementwise("Add", x, bias), 2)
    return [emit.op("Mul", signal, *gelu(emit, gate))]


def _sum(emit: Emitter, x: ir.Value, bias: ir.Value | None, skip: ir.Value) -> ir.Value:
    """Rounded once, as the kernels do."""
    total = emit.cast(x, FP32)
    for term in filter(None, (bias, skip)):
        total = emit.elementwise("Add", total, emit.cast(term, FP32))
    return emit.cast(total, dtype_of(x))


def bias_add(emit: Emitter, x: ir.Value, bias: ir.Value, skip: ir.Value) -> Values:
    return [_sum(emit, x, bias, skip)]


def _over_root_mean_square(emit: Emitter, wide: ir.Value, epsilon: float) -> ir.Value:
    mean = emit.reduce("ReduceMean", emit.elementwise("Pow", wide, emit.scalar(2, wide)))
    return emit.elementwise("Div", wide, emit.op("Sqrt", emit.op("Add", mean, emit.scalar(epsilon, wide))))


def layer_norm(
    emit: Emitter, x: ir.Value, gamma: ir.Value, beta: ir.Value, *, epsilon: float, axis: int = -1
) -> Values:
    wide = emit.cast(x, FP32)
    centred = emit.elementwise("Sub", wide, emit.reduce("ReduceMean", wide))
    normal = emit.cast(_over_root_mean_square(emit, centred, epsilon), dtype_of(x))
    return [emit.elementwise("Add", emit.elementwise("Mul", normal, gamma), beta)]


def rms_norm(emit: Emitter, x: ir.Value, gamma: ir.Value, *, epsilon: float, axis: int = -1) -> Values:
    normal = emit.cast(_over_root_mean_square(emit, emit.cast(x, FP32), epsilon), dtype_of(x))
    return [emit.elementwise("Mul", normal, gamma)]


def skip_layer_norm(
    emit: Emitter,
    x: ir.Value,
    skip: ir.Value,
    gamma: ir.Value,
    beta: ir.Value,
    bias: ir.Value | None = None,
    *,
    epsilon: float,
) -> Values:
    total = _sum(emit, x, bias, skip)
    return [*layer_norm(emit, total, gamma, beta, epsilon=epsilon), None, None, total]


def group_norm(
    emit: Emitter,
    x: ir.Value,
    gamma: ir.Value,
    beta: ir.Value,
    *,
    groups: int,
    epsilon: float,
    activation: int,
    channels_last: int = 1,
) -> Values:
    """In fp32, where a group's sum of squares and a rescaled VAE's epsilon both fit."""
    wide = emit.cast(emit.transpose(x, 0, 3, 1, 2) if channels_last else x, FP32)
    sizes = sizes_of(wide)
    batch, channels, height, width = sizes
    assert isinstance(channels, int)
    # Rank 4, because DirectML before onnxruntime 1.13 refuses InstanceNormalization at rank 3.
    grouped = emit.reshape(wide, (batch, groups, 1, height * width * (channels // groups)))
    ones, zeros = (emit.constant(np.full(groups, fill, np.float32)) for fill in (1, 0))
    normal = emit.reshape(
        emit.elementwise("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon), sizes
    )
    gamma, beta = (emit.reshape(vector, (channels, 1, 1)) for vector in (gamma, beta))
    result = emit.elementwise("Add", emit.elementwise("Mul", normal, gamma), beta)
    result = emit.cast(_swish(emit, result, 1) if activation else result, dtype_of(x))
    return [emit.transpose(result, 0, 2, 3, 1) if channels_last else result]


def skip_group_norm(
    emit: Emitter,
    x: ir.Value,
    gamma: ir.Value,
    beta: ir.Value,
    skip: ir.Value,
    bias: ir.Value | None = None,
    **attributes: Any,
) -> Values:
    total = _sum(emit, x, bias, skip)
    return [*group_norm(emit, total, gamma, beta, **attributes), total]


def _conv_over_rows(
    emit: Emitter, x: ir.Value, kernel: ir.Value, *bias: ir.Value, strides: Sequence[int], pads: Sequence[int]
) -> ir.Value:
    """A row of pixels is one long row of numbers, along which the kernel moves a pixel at a time."""
    channels = sizes_of(kernel)[-1]
    x, kernel = (
        emit.op("Unsqueeze", emit.op("Reshape", each, emit.ints(0, 0, -1)), emit.ints(1))
        for each in (x, kernel)
    )
    top, left, bottom, right = pads
    pads = [top, left * channels, bottom, right * channels]  # type: ignore[list-item]
    return emit.op("Conv", x, kernel, *bias, strides=[strides[0], strides[1] * channels], pads=pads)


def nhwc_conv(emit: Emitter, x: ir.Value, kernel: ir.Value, *bias: ir.Value, **attributes: Any) -> Values:
    is_plain = attributes.keys() == {"kernel_shape", "strides", "pads"}
    if is_plain and kernel.shape and math.prod(kernel.shape.numpy()) > _LARGEST_TRANSPOSED_KERNEL:
        result = _conv_over_rows(
            emit, x, kernel, *bias, strides=attributes["strides"], pads=attributes["pads"]
        )
        return [emit.op("Transpose", result, perm=[0, 2, 3, 1])]
    x, kernel = (emit.op("Transpose", operand, perm=[0, 3, 1, 2]) for operand in (x, kernel))
    return [emit.op("Transpose", emit.op("Conv", x, kernel, *bias, **attributes), perm=[0, 2, 3, 1])]


def _run_bounds(emit: Emitter, length: Size, runs: int) -> list[ir.Value]:
    """Where each of `runs` nearly equal parts of the length starts, and where the last one ends."""
    if isinstance(length, int):
        return [emit.ints(length * at // runs) for at in range(runs + 1)]
    multiples = emit.op("Mul", emit.size_vector(length), emit.ints(*range(runs + 1)))
    bounds = emit.op("Div", multiples, emit.ints(runs))
    return [emit.op("Gather", bounds, emit.ints(at)) for at in range(runs + 1)]


def _joined_rows(emit: Emitter, parts: Sequence[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    groups = (parts[at : at + _MOST_JOINED] for at in range(0, len(parts), _MOST_JOINED))
    return _joined_rows(
        emit, [emit.op("Concat", *group, axis=2) if group[1:] else group[0] for group in groups]
    )


def attention(
    emit: Emitter,
    query: ir.Value,
    key: ir.Value | None = None,
    value: ir.Value | None = None,
    projection_bias: None = None,
    padding_mask: None = None,
    bias: ir.Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float | None = None,
    runs: int = 1,
) -> Values:
    """With `runs`, the queries attend in that many parts, each of which makes a share of the scores."""
    parts = [part for part in (query, key, value) if part is not None]
    if len(parts) < 3:
        parts[-1:] = emit.split(parts[-1], 4 - len(parts), axis=3)
    batch, length, *rest = sizes_of(parts[0])
    width = math.prod(size for size in rest if not isinstance(size, Dim))
    head = width // num_heads
    query, key, value = (emit.reshape(part, (*sizes_of(part)[:2], num_heads, head)) for part in parts)
    # Scaled before the product, whose result then has more room in fp16.
    query = emit.elementwise("Mul", query, emit.scalar(scale or head**-0.5, query))
    query, key = emit.transpose(query, 0, 2, 1, 3), emit.transpose(key, 0, 2, 3, 1)
    if unidirectional:
        square = emit.op("Expand", emit.scalar(MASKED, query), emit.shape_tensor([length, length]))
        bias = emit.op("Trilu", square, emit.constant(np.array(1, np.int64)))
    # Some masks are the same for every query, and have one row.
    has_rows = bias is not None and (unidirectional or sizes_of(bias)[-2] != 1)

    def attend(*bounds: ir.Value) -> ir.Value:
        def rows(whole: ir.Value) -> ir.Value:
            return emit.op("Slice", whole, *bounds, emit.ints(-2)) if bounds else whole

        scores = emit.op("MatMul", rows(query), key)
        if bias is not None:
            scores = emit.op("Add", scores, rows(bias) if has_rows else bias)
        return emit.op("MatMul", emit.op("Softmax", scores, axis=-1), emit.transpose(value, 0, 2, 1, 3))

    each_run = pairwise(_run_bounds(emit, length, runs)) if runs > 1 else [()]
    attended = _joined_rows(emit, [attend(*bounds) for bounds in each_run])
    emit.set_shape(attended, (batch, num_heads, length, head))
    return [emit.reshape(emit.transpose(attended, 0, 2, 1, 3), (batch, length, width))]


def rotary_embedding(
    emit: Emitter, x: ir.Value, positions: ir.Value, cosines: ir.Value, sines: ir.Value, *, interleaved: int
) -> Values:
    """Turns each pair of a head's numbers: neighbours if `interleaved`, and else one from each half."""
    (batch, length, width), pairs = sizes_of(x), sizes_of(cosines)[1]
    assert isinstance(width, int) and isinstance(pairs, int)
    heads = width // (2 * pairs)

    def joined(first: ir.Value, second: ir.Value) -> ir.Value:
        *leading, last = sizes_of(first)
        both = emit.op("Concat", first, second, axis=-1, shape=(*leading, 2 * last))
        return emit.reshape(both, (*leading[:3], 2 * pairs))

    def at_positions(table: ir.Value) -> ir.Value:
        rows = emit.op("Gather", table, positions, shape=(batch, length, pairs))
        rows = emit.reshape(rows, (batch, length, 1, pairs, *[1] * interleaved))
        return joined(rows, rows)

    by_head = emit.reshape(x, (batch, length, heads, 2 * pairs))
    first, second = emit.split(
        emit.reshape(x, (batch, length, heads, pairs, 2)) if interleaved else by_head, 2
    )
    turned = joined(emit.elementwise("Mul", second, emit.scalar(-1, x)), first)
    terms = [
        emit.elementwise("Mul", part, at_positions(table))
        for part, table in ((by_head, cosines), (turned, sines))
    ]
    return [emit.reshape(emit.elementwise("Add", *terms), (batch, length, width))]


DEFINITIONS: dict[str, Callable[..., Values]] = {
    "ms.BiasAdd": bias_add,
    "ms.BiasSplitGelu": bias_split_gelu,
    "ms.FastGelu": fast_gelu,
    "ms.Gelu": gelu,
    "ms.GroupNorm": group_norm,
    "ms.MultiHeadAttention": attention,
    "ms.NhwcConv": nhwc_conv,
    "ms.QuickGelu": quick_gelu,
    "ms.RotaryEmbedding": rotary_embedding,
    "ms.SkipGroupNorm": skip_group_norm,
    "ms.SkipLayerNormalization": skip_layer_norm,
    "LayerNormalization": layer_norm,
    RMS_NORM: rms_norm,
}


def features_of(node: ir.Node) -> set[str]:
    """What a target must have to run a fused node, in the words of `Target.fused`."""
    features = {node.op_type}
    if node.op_type == "MultiHeadAttention":
        _, key, value, _, _, bias = (*node.inputs, *[None] * 5)[:6]
        bias_heads = bias.shape[1] if bias is not None and len(bias.shape or ()) == 4 and bias.shape else None
        forms = {
            "PackedAttention": key is None or value is None,
            "AttentionBias": bias is not None,
            "BiasForAllHeads": bias_heads == 1 != node.attributes.get_int("num_heads"),
            "CausalAttention": node.attributes.get_int("unidirectional", 0),
        }
        features |= {form for form, used in forms.items() if used}
    return features
