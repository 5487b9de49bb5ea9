"""Group and layer normalization."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import FP32, sizes_of
from publisher.graph.ops.views import reshape
from publisher.graph.tracing.operand import CHANNELS_FIRST, CHANNELS_LAST, Operand, UnsupportedError
from publisher.graph.tracing.tracer import Tracer

# For the order of an image's flattened pixels, the order of the image.
_IMAGE_ORDERS: dict[tuple[int, ...], tuple[int, ...]] = {(0, 1, 2): CHANNELS_FIRST, (0, 2, 1): CHANNELS_LAST}


def _affine(
    tracer: Tracer, weight: Operand | None, bias: Operand | None, width: int, dtype: ir.DataType
) -> list[ir.Value]:
    return [
        tracer.numbers(np.full(width, neutral), dtype) if vector is None else tracer.value(vector, dtype)
        for vector, neutral in ((weight, 1), (bias, 0))
    ]


def _as_image(tracer: Tracer, x: Operand) -> Operand:
    """With four axes. Flattened pixels get their image back, whose norm can fuse with the sum before it."""
    node = x.source.producer() if isinstance(x.source, ir.Value) and x.rank == 3 else None
    image = node.inputs[0] if node is not None and node.op_type == "Reshape" else None
    order = _IMAGE_ORDERS.get(x.order)
    if order and image is not None and len(sizes_of(image)) == 4:
        unflattened = tracer.operand(image, order)
        if unflattened.shape[:2] == x.shape[:2]:
            return unflattened
    return x if x.rank == 4 else reshape(tracer, x, (*x.shape[:2], -1, 1))


def group_norm(
    tracer: Tracer,
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Operand:
    image, is_fused = _as_image(tracer, x), "GroupNorm" in tracer.fused
    order = CHANNELS_LAST if is_fused else CHANNELS_FIRST
    # A rescaled VAE's epsilon is far below what fp16 can hold.
    widens = tracer.spec.residual_divisor > 1 and is_fused and not tracer.target.fp32_inside_norms
    value = tracer.op(
        "ms.GroupNorm",
        tracer.value(image, FP32 if widens else tracer.promoted(image), order),
        *_affine(tracer, weight, bias, x.fixed_size(1), FP32),
        groups=num_groups,
        epsilon=float(eps),
        activation=0,
        channels_last=int(is_fused),
    )
    return reshape(tracer, tracer.result(value, image.shape, order), x.shape)


def layer_norm(
    tracer: Tracer,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Operand:
    if len(normalized_shape) != 1:
        raise UnsupportedError("a layer norm over several axes")
    dtype = tracer.promoted(x)
    affine = _affine(tracer, weight, bias, x.fixed_size(-1), dtype)
    value = tracer.op("LayerNormalization", tracer.value(x, dtype), *affine, axis=-1, epsilon=float(eps))
    return tracer.result(value, x.shape)
