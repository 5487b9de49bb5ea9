"""Operations that change a tensor's shape, order or type, and none of its numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from publisher.graph.emitter import NARROW_FLOATS
from publisher.graph.tracing.constants import TORCH_TYPES, onnx_type
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.sizes import Extent, product, quotient, simplified
from publisher.graph.tracing.tracer import Tracer
from publisher.template import Weight


def same(tracer: Tracer, x: Operand, memory_format: Any = None) -> Operand:
    return x


def dropout(tracer: Tracer, x: Operand, p: float, train: bool) -> Operand:
    if train and p:
        raise UnsupportedError("dropout in training mode")
    return x


def to(
    tracer: Tracer,
    x: Operand,
    dtype: torch.dtype | None = None,
    device: Any = None,
    layout: Any = None,
    non_blocking: bool = False,
) -> Operand:
    """A float never narrows here. A product narrows its own inputs, and nothing else needs to."""
    wanted = onnx_type(dtype) if dtype else x.dtype
    if wanted == x.dtype or (wanted in NARROW_FLOATS and x.dtype.is_floating_point()):
        return x
    if wanted == ir.DataType.DOUBLE:
        raise UnsupportedError("float64 at run time")
    if isinstance(x.source, Weight) and wanted.is_floating_point():
        return replace(x, dtype=wanted)
    return tracer.result(tracer.cast(tracer.value(x, order=x.order), wanted), x.shape, x.order)


def type_as(tracer: Tracer, x: Operand, other: Operand) -> Operand:
    return to(tracer, x, TORCH_TYPES[other.dtype])


def permute(tracer: Tracer, x: Operand, dims: Sequence[int]) -> Operand:
    return x.permuted(*map(x.axis, dims))


def transpose(tracer: Tracer, x: Operand, dim0: int = 0, dim1: int = -1) -> Operand:
    swapped = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permuted(*(swapped.get(axis, axis) for axis in range(x.rank)))


def einsum(tracer: Tracer, equation: str, tensors: Sequence[Operand]) -> Operand:
    """Only one that permutes, such as `ij->ji`."""
    before, _, after = equation.partition("->")
    if not before.isalpha() or sorted(set(before)) != sorted(after) or len(before) != len(after):
        raise UnsupportedError(f"the einsum {equation}")
    return tensors[0].permuted(*map(before.index, after))


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def reshape(tracer: Tracer, x: Operand, shape: Sequence[Extent]) -> Operand:
    if -1 in shape:
        rest = quotient(product(x.shape), product([size for size in shape if size != -1]))
        shape = [rest if size == -1 else size for size in shape]
    shape = tuple(map(simplified, shape))
    if shape == x.shape:
        return x
    if product(shape) != product(x.shape):
        raise UnsupportedError(f"a reshape to {_spelled(tracer, shape)} of {_spelled(tracer, x.shape)}")
    if not isinstance(x.source, ir.Value):
        source = x.source.transpose(*(x.order.index(axis) for axis in range(x.rank)))
        return Operand(source.reshape(*shape), x.dtype, shape, tuple(range(len(shape))))
    # Flattening an image's pixels, or the reverse, moves no data while the channels stay last.
    if min(x.rank, len(shape)) > 2 and x.order == _channels_last(x.rank) and shape[:2] == x.shape[:2]:
        value, order = x.source, _channels_last(len(shape))
    else:
        value, order = tracer.value(x), tuple(range(len(shape)))
    return tracer.result(tracer.reshape(value, tracer.dims([shape[axis] for axis in order])), shape, order)


def _spelled(tracer: Tracer, shape: Sequence[Extent]) -> str:
    return f"[{', '.join(map(str, tracer.dims(shape)))}]"


def view(tracer: Tracer, x: Operand, size: Sequence[Extent]) -> Operand:
    return reshape(tracer, x, size)


def flatten(tracer: Tracer, x: Operand, start_dim: int = 0, end_dim: int = -1) -> Operand:
    return reshape(tracer, x, (*x.shape[: x.axis(start_dim)], -1, *x.shape[x.axis(end_dim) + 1 :]))


def unflatten(tracer: Tracer, x: Operand, dim: int, sizes: Sequence[Extent]) -> Operand:
    return reshape(tracer, x, (*x.shape[: x.axis(dim)], *sizes, *x.shape[x.axis(dim) + 1 :]))


def unsqueeze(tracer: Tracer, x: Operand, dim: int) -> Operand:
    axis = dim % (x.rank + 1)
    return reshape(tracer, x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(tracer: Tracer, x: Operand, dim: int) -> Operand:
    axis = x.axis(dim)
    return reshape(tracer, x, x.shape[:axis] + x.shape[axis + 1 :]) if x.fixed_size(axis) == 1 else x


def with_rank(tracer: Tracer, x: Operand, rank: int) -> Operand:
    """The operand with leading axes of size 1, as broadcasting adds them."""
    return reshape(tracer, x, (1,) * (rank - x.rank) + x.shape)


def expand(tracer: Tracer, x: Operand, size: Sequence[Extent]) -> Operand:
    x = with_rank(tracer, x, len(size))
    shape = tuple(old if new == -1 else new for old, new in zip(x.shape, size, strict=True))
    if shape == x.shape:
        return x
    growth = tracer.dims([1 if shape[axis] == x.shape[axis] else shape[axis] for axis in x.order])
    return tracer.result(
        tracer.op("Expand", tracer.value(x, order=x.order), tracer.shape_tensor(growth)), shape, x.order
    )


def expand_as(tracer: Tracer, x: Operand, other: Operand) -> Operand:
    return expand(tracer, x, other.shape)
