"""Matrix products and convolutions. With weights, they compute in their module's precision."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from publisher.graph.emitter import BF16, FP32
from publisher.graph.ops.elementwise import broadcast
from publisher.graph.ops.views import reshape, with_rank
from publisher.graph.tracing.operand import CHANNELS_LAST, Operand, UnsupportedError
from publisher.graph.tracing.sizes import quotient, simplified
from publisher.graph.tracing.tracer import Tracer
from publisher.precisions import PRECISIONS
from publisher.template import Weight


def _product_type(tracer: Tracer, *factors: Operand) -> ir.DataType:
    has_weight = any(isinstance(factor.source, Weight) for factor in factors)
    return tracer.dtype if has_weight else tracer.promoted(*factors)


def matmul(tracer: Tracer, x: Operand, other: Operand) -> Operand:
    if other.rank < 2 or (x.rank < 2 and other.rank > 2):
        raise UnsupportedError("a product with a vector")
    rank, dtype = max(x.rank, other.rank), _product_type(tracer, x, other)
    leading = x.shape[:-2]
    if other.rank > 2:
        x, other = (with_rank(tracer, factor, rank) for factor in (x, other))
        leading = broadcast(tracer, [x.shape[:-2], other.shape[:-2]])
    value = tracer.op("MatMul", tracer.value(x, dtype), tracer.value(other, dtype))
    return tracer.result(value, (*leading, *x.shape[-2:-1], other.shape[-1]))


def matrix_product(tracer: Tracer, x: Operand, mat2: Operand) -> Operand:
    return matmul(tracer, x, mat2)


def linear(tracer: Tracer, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    product = matmul(tracer, x, weight.permuted(1, 0))
    if bias is None:
        return product
    return tracer.result(
        tracer.op("Add", tracer.value(product), tracer.value(bias, product.dtype)), product.shape
    )


def _pair(numbers: Sequence[int]) -> list[int]:
    return [numbers[0], numbers[-1]]


def convolution(
    tracer: Tracer,
    image: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Operand:
    if image.rank != 4:
        raise UnsupportedError("a convolution of an image that has no batch")
    stride, padding, dilation = map(_pair, (stride, padding, dilation))
    order, window = tracer.image_order, [weight.fixed_size(2), weight.fixed_size(3)]
    is_pointwise = (window, stride, padding, groups) == ([1, 1], [1, 1], [0, 0], 1)
    # An int8 product takes its range at run time and leaves its result unrounded; a convolution does neither.
    is_int8 = PRECISIONS[tracer.spec.precision].is_calibrated and tracer.target.has_int8_operators
    if is_pointwise and (order == CHANNELS_LAST or is_int8):
        matrix = reshape(tracer, weight, weight.shape[:2])
        return linear(tracer, image.permuted(*CHANNELS_LAST), matrix, bias).permuted(0, 3, 1, 2)
    attributes: dict[str, Any] = {"kernel_shape": window, "strides": stride, "pads": padding * 2}
    attributes |= {"dilations": dilation} if dilation != [1, 1] else {}
    attributes |= {"group": groups} if groups != 1 else {}
    dtype = _product_type(tracer, image, weight)
    # ONNX's Conv takes bf16 only from opset 22. OpenVINO's does.
    dtype = FP32 if dtype == BF16 and not tracer.spec.for_ir else dtype
    value = tracer.op(
        "ms.NhwcConv" if order == CHANNELS_LAST else "Conv",
        tracer.value(image, dtype, order),
        tracer.value(weight, dtype, order),
        *([] if bias is None else [tracer.value(bias, dtype)]),
        **attributes,
    )
    sides = [
        quotient(simplified(side + 2 * margin - spread * (taps - 1) - 1 + step), step)
        for side, taps, step, margin, spread in zip(
            image.shape[2:], window, stride, padding, dilation, strict=True
        )
    ]
    return tracer.result(value, (image.shape[0], weight.shape[0], *sides), order)
