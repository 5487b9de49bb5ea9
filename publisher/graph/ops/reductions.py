"""Operations that combine the numbers along some axes."""

from collections.abc import Callable, Sequence

import torch

from publisher.graph.emitter import FP32, INT64
from publisher.graph.ops.elementwise import comparison
from publisher.graph.ops.views import reshape, to
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.tracer import Tracer


def _without(tracer: Tracer, x: Operand, axes: Sequence[int]) -> Operand:
    return reshape(tracer, x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def reduction(operator: str) -> Callable[..., Operand]:
    """In fp32, because a sum soon passes the end of fp16."""

    def reduce(
        tracer: Tracer, x: Operand, dim: Sequence[int] | None = None, keepdim: bool = False
    ) -> Operand:
        if not x.dtype.is_floating_point():
            raise UnsupportedError("a sum of integers")
        axes = [x.axis(each) for each in dim or range(x.rank)]
        value = tracer.reduce(operator, tracer.value(x, FP32, x.order), *map(x.order.index, axes))
        result = tracer.result(
            value, [1 if axis in axes else size for axis, size in enumerate(x.shape)], x.order
        )
        return result if keepdim else _without(tracer, result, axes)

    return reduce


def any_true(tracer: Tracer, x: Operand, dim: int, keepdim: bool = False) -> Operand:
    flags = to(tracer, to(tracer, x, torch.bool), torch.float32)
    return comparison("Greater")(tracer, reduction("ReduceMax")(tracer, flags, [dim], keepdim), 0)


def argmax(tracer: Tracer, x: Operand, dim: int | None = None, keepdim: bool = False) -> Operand:
    """GPU providers have none for integers. fp32 holds those up to 16 million exactly, as token ids are."""
    if dim is None:
        raise UnsupportedError("an argmax over all axes")
    axis = x.axis(dim)
    value = tracer.op("ArgMax", tracer.value(x, FP32, x.order), axis=x.order.index(axis), dtype=INT64)
    result = tracer.result(value, x.resized(axis, 1), x.order)
    return result if keepdim else _without(tracer, result, [axis])


def softmax(tracer: Tracer, x: Operand, dim: int, dtype: torch.dtype | None = None) -> Operand:
    x = to(tracer, x, dtype)
    value = tracer.value(x, tracer.promoted(x), x.order)
    return tracer.result(tracer.op("Softmax", value, axis=x.order.index(x.axis(dim))), x.shape, x.order)
