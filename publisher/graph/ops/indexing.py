"""Operations that pick, join or repeat a tensor's numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from publisher.graph.emitter import BOOL, INT32, INT64, sizes_of
from publisher.graph.ops.elementwise import broadcast, masked_fill
from publisher.graph.ops.views import reshape, squeeze, to, unsqueeze
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.sizes import Extent, simplified
from publisher.graph.tracing.tracer import Tracer

# What torch passes for a slice that has no end.
_NO_END = 2**63 - 1
# The key under which a slice notes what it was cut from, along which axis, and its start and end.
_CUT = "cut"
_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _position(tracer: Tracer, index: Extent, size: Extent) -> Extent:
    """A slice's start or end, counted from 0 and no further than `size`."""
    if isinstance(index, int) and isinstance(size, int):
        return slice(index).indices(size)[1]
    if index == _NO_END or tracer.sizes.is_at_most(size, index):
        return size
    position = simplified(size + index) if isinstance(index, int) and index < 0 else index
    if not (tracer.sizes.is_at_most(0, position) and tracer.sizes.is_at_most(position, size)):
        raise UnsupportedError("a slice that may pass the end of a size known only at run time")
    return position


def _joined_part(value: ir.Value, axis: int, start: Extent, stop: Extent) -> ir.Value | None:
    """The one of a Concat's inputs that a slice of its result would give back."""
    node = value.producer()
    if node is None or node.op_type != "Concat" or node.attributes.get_int("axis") != axis:
        return None
    offset = 0
    for part in filter(None, node.inputs):
        size = sizes_of(part)[axis]
        if not isinstance(size, int):
            return None
        if (offset, offset + size) == (start, stop):
            return part
        offset += size
    return None


def slice_along(
    tracer: Tracer, x: Operand, dim: int = 0, start: Extent | None = None, end: Extent | None = None
) -> Operand:
    axis = x.axis(dim)
    size, stored = x.shape[axis], x.order.index(axis)
    start, stop = (_position(tracer, index, size) for index in (start or 0, _NO_END if end is None else end))
    if (start, stop) == (0, size):
        return x
    if not tracer.sizes.is_at_most(start, stop):
        raise UnsupportedError("a slice that may end before it starts")
    value = tracer.value(x, order=x.order)
    part = _joined_part(value, stored, start, stop)
    if part is None:
        ends = (tracer.shape_tensor(tracer.dims([each])) for each in (start, stop))
        part = tracer.op("Slice", value, *ends, tracer.ints(stored))
        part.meta[_CUT] = (value, stored, start, stop)
    return tracer.result(part, x.resized(axis, stop - start), x.order)


def _gather(tracer: Tracer, x: Operand, axis: int, indices: Sequence[int]) -> Operand:
    value = tracer.op(
        "Gather", tracer.value(x, order=x.order), tracer.ints(*indices), axis=x.order.index(axis)
    )
    return tracer.result(value, x.resized(axis, len(indices)), x.order)


def select(tracer: Tracer, x: Operand, dim: int, index: Extent) -> Operand:
    if not isinstance(index, int):
        raise UnsupportedError("an index known only at run time")
    return squeeze(tracer, _gather(tracer, x, x.axis(dim), [index]), dim)


def index_select(tracer: Tracer, x: Operand, dim: int, index: Operand) -> Operand:
    axis = x.axis(dim)
    if index.rank != 1:
        raise UnsupportedError("an index_select by one number")
    value = tracer.op("Gather", tracer.value(x, order=x.order), tracer.value(index), axis=x.order.index(axis))
    return tracer.result(value, x.resized(axis, index.shape[0]), x.order)


def flip(tracer: Tracer, x: Operand, dims: Sequence[int]) -> Operand:
    for axis in map(x.axis, dims):
        x = _gather(tracer, x, axis, range(x.fixed_size(axis))[::-1])
    return x


def split_in_sizes(tracer: Tracer, x: Operand, split_sizes: Sequence[Extent], dim: int = 0) -> list[Operand]:
    axis = x.axis(dim)
    inputs = [tracer.value(x, order=x.order), tracer.shape_tensor(tracer.dims(split_sizes))]
    parts = tracer.node("Split", inputs, len(split_sizes), axis=x.order.index(axis))
    return [
        tracer.result(part, x.resized(axis, size), x.order)
        for part, size in zip(parts, split_sizes, strict=True)
    ]


def split(tracer: Tracer, x: Operand, split_size: int, dim: int = 0) -> list[Operand]:
    whole = x.fixed_size(dim)
    return split_in_sizes(tracer, x, [min(split_size, whole - at) for at in range(0, whole, split_size)], dim)


def chunk(tracer: Tracer, x: Operand, chunks: int, dim: int = 0) -> list[Operand]:
    return split(tracer, x, math.ceil(x.fixed_size(dim) / chunks), dim)


def _whole_of(values: Sequence[ir.Value], axis: int) -> ir.Value | None:
    """The value whose consecutive slices these are, from its start."""
    whole, end = values[0].meta.get(_CUT, [None])[0], 0
    for value in values:
        *origin, stop = value.meta.get(_CUT, [None])
        if origin != [whole, axis, end]:
            return None
        end = stop
    return whole  # type: ignore[no-any-return]


def concatenate(tracer: Tracer, parts: Sequence[Operand], dim: int = 0) -> Operand:
    first = next((part for part in parts if part.is_activation), parts[0])
    axis = first.axis(dim)
    dtype = BOOL if all(part.dtype == BOOL for part in parts) else tracer.promoted(*parts)
    shape = list(broadcast(tracer, [part.resized(axis, 1) for part in parts]))
    shape[axis] = sum(part.shape[axis] for part in parts)
    values, stored = [tracer.value(part, dtype, first.order) for part in parts], first.order.index(axis)
    whole = _whole_of(values, stored)
    if whole is None or sizes_of(whole)[stored] != tracer.dims(shape)[axis]:
        whole = tracer.op("Concat", *values, axis=stored)
    return tracer.result(whole, shape, first.order)


def stack(tracer: Tracer, parts: Sequence[Operand], dim: int = 0) -> Operand:
    return concatenate(tracer, [unsqueeze(tracer, part, dim) for part in parts], dim)


def embedding(
    tracer: Tracer, table: Operand, indices: Operand, padding_idx: int = -1, sparse: bool = False
) -> Operand:
    """The last two arguments only concern gradients."""
    rows = tracer.op("Gather", tracer.value(table), tracer.value(indices))
    return tracer.result(rows, (*indices.shape, *table.shape[1:]))


def arange(
    tracer: Tracer,
    end: Extent,
    dtype: torch.dtype | None = None,
    device: Any = None,
    pin_memory: bool | None = None,
) -> Operand:
    counting = INT32 if dtype == torch.int32 else INT64
    zero, one = (tracer.numbers(np.array(number), counting) for number in (0, 1))
    count = tracer.cast(tracer.op("Squeeze", tracer.shape_tensor(tracer.dims([end]))), counting)
    return to(tracer, tracer.result(tracer.op("Range", zero, count, one), [end]), dtype)


def _counts_up_to(numbers: Operand, size: Extent) -> bool:
    """Whether the operand is 0, 1, ... up to `size`."""
    if numbers.shape != (size,):
        return False
    if isinstance(numbers.source, ir.Value):
        return (node := numbers.source.producer()) is not None and node.op_type == "Range"
    return isinstance(numbers.source, np.ndarray) and np.array_equal(numbers.source, np.arange(size))


def _position_of_each_row(tracer: Tracer, x: Operand, positions: Operand) -> ir.Value:
    rows, length, *rest = x.shape
    if "GatherND" in tracer.target.missing_operators and isinstance(rows, int) and isinstance(length, int):
        places = tracer.op(
            "Add", tracer.value(positions, INT64), tracer.ints(*range(0, rows * length, length))
        )
        return tracer.op("Gather", tracer.value(reshape(tracer, x, (rows * length, *rest))), places)
    column = tracer.value(unsqueeze(tracer, positions, 1), INT64)
    return tracer.op("GatherND", tracer.value(x), column, batch_dims=1)


def index(tracer: Tracer, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    """Takes rows, as in `x[rows]`, or one position of each row, as in `x[arange(len(x)), positions]`."""
    match [each if each is not None and each.dtype != BOOL else None for each in indices]:
        case [Operand() as rows]:
            return embedding(tracer, x, rows)
        case [Operand() as rows, Operand() as positions] if (
            _counts_up_to(rows, x.shape[0]) and positions.shape == rows.shape
        ):
            return tracer.result(_position_of_each_row(tracer, x, positions), (x.shape[0], *x.shape[2:]))
    raise UnsupportedError("this kind of indexing by tensors")


def index_put(tracer: Tracer, x: Operand, indices: Sequence[Operand | None], values: Operand) -> Operand:
    """Sets what a mask marks to one number, as in `x[mask] = 0`."""
    match indices:
        case [Operand() as mask] if mask.dtype == BOOL and not values.rank:
            return masked_fill(
                tracer, x, reshape(tracer, mask, mask.shape + (1,) * (x.rank - mask.rank)), values
            )
    raise UnsupportedError("this kind of assignment to a part of a tensor")


def pad(
    tracer: Tracer, x: Operand, pad: Sequence[Extent], mode: str = "constant", value: float | None = None
) -> Operand:
    if mode not in _PADDING_MODES or not all(isinstance(count, int) and count >= 0 for count in pad):
        raise UnsupportedError(f"{mode} padding by {list(pad)}")
    # torch lists the last axis first.
    before, after = ([0] * (x.rank - len(pad) // 2) + list(pad[side::2])[::-1] for side in (0, 1))
    padded = tracer.value(x, tracer.promoted(x, value) if value else None, x.order)
    inputs = [padded, tracer.ints(*(side[axis] for side in (before, after) for axis in x.order))]
    inputs += [tracer.scalar(value, padded)] if value else []
    attributes: dict[str, Any] = {} if mode == "constant" else {"mode": _PADDING_MODES[mode]}
    shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
    return tracer.result(tracer.op("Pad", *inputs, **attributes), shape, x.order)


def upsample_nearest(
    tracer: Tracer,
    image: Operand,
    output_size: Sequence[Extent] | None,
    scale_factors: Sequence[float] | None,
) -> Operand:
    order = tracer.image_order
    if output_size:
        shape = (*image.shape[:2], *output_size)
        extent = [None, None, tracer.shape_tensor(tracer.dims([shape[axis] for axis in order]))]
    elif scale_factors and all(float(factor).is_integer() for factor in scale_factors):
        factors = [1, 1, *map(int, scale_factors)]
        shape = tuple(size * factor for size, factor in zip(image.shape, factors, strict=True))
        extent = [None, tracer.constant(np.array(factors, np.float32)[list(order)])]
    else:
        raise UnsupportedError(f"upsampling by {scale_factors}")
    value = tracer.op(
        "Resize",
        tracer.value(image, order=order),
        *extent,
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    return tracer.result(value, shape, order)
