"""Group, layer and RMS normalization."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import FP32, RMS_NORM, sizes_of
from publisher.graph.ops.views import reshape
from publisher.graph.tracing.operand import CHANNELS_FIRST, CHANNELS_LAST, Operand, UnsupportedError
from publisher.graph.tracing.tracer import Tracer
from publisher.targets.target import newest

# For the order of an image's flattened pixels, the order of the image.
_IMAGE_ORDERS: dict[tuple[int, ...], tuple[int, ...]] = {(0, 1, 2): CHANNELS_FIRST, (0, 2, 1): CHANNELS_LAST}


def _affine(
    tracer: Tracer, vectors: Sequence[Operand | None], width: int, dtype: ir.DataType
) -> list[ir.Value]:
    """`vectors` are a norm's scale and, if it can have one, its bias."""
    return [
        tracer.numbers(np.full(width, neutral), dtype) if vector is None else tracer.value(vector, dtype)
        for vector, neutral in zip(vectors, (1, 0), strict=False)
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
        *_affine(tracer, (weight, bias), x.fixed_size(1), FP32),
        groups=num_groups,
        epsilon=float(eps),
        activation=0,
        channels_last=int(is_fused),
    )
    return reshape(tracer, tracer.result(value, image.shape, order), x.shape)


def _last_axis_norm(
    tracer: Tracer, operator: str, x: Operand, axes: int, affine: Sequence[Operand | None], epsilon: float
) -> Operand:
    """Large activations are widened for a kernel that might square them in fp16. Its results are small."""
    if axes != 1:
        raise UnsupportedError("a layer norm over several axes")
    dtype = narrow = tracer.promoted(x)
    if tracer.has_large_activations:
        dtype, narrow = dtype if tracer.target.fp32_inside_norms else FP32, tracer.dtype
    if dtype != narrow and operator != RMS_NORM:
        # The optimizer of 1.14 fuses this with the sum before it, whatever their types, and then fails.
        tracer.first_onnxruntime = newest([tracer.first_onnxruntime, "1.16"])
    order = x.order if x.order[-1] == x.rank - 1 else tuple(range(x.rank))
    vectors = _affine(tracer, affine, x.fixed_size(-1), dtype)
    value = tracer.op(operator, tracer.value(x, dtype, order), *vectors, axis=-1, epsilon=float(epsilon))
    normal = tracer.result(value, x.shape, order)
    return tracer.result(tracer.value(normal, narrow, order), x.shape, order)


def layer_norm(
    tracer: Tracer,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Operand:
    return _last_axis_norm(tracer, "LayerNormalization", x, len(normalized_shape), (weight, bias), eps)


def rms_norm(
    tracer: Tracer,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Operand:
    if eps is None:
        raise UnsupportedError("an RMS norm whose epsilon depends on its type")
    return _last_axis_norm(tracer, RMS_NORM, x, len(normalized_shape), (weight,), eps)
