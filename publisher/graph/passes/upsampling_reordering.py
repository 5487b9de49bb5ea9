"""Multiplies before it enlarges, where nearest neighbours are followed by a 3x3 convolution.

Each tap of a kernel is a matrix product pixel by pixel, and that commutes with repeating pixels. Multiplying
first takes a quarter of the arithmetic. The nine products are then enlarged, shifted and added.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import Dim, Emitter, dtype_of, replace, sizes_of, weight_of
from publisher.graph.passes.linear_layers import Linear
from publisher.graph.passes.rewriting import NodePass, attributes_of, inputs_of
from publisher.graph.tracing.operand import CHANNELS_LAST
from publisher.template import Weight

_TAPS = 9
_PLAIN_3X3 = {"kernel_shape": (3, 3), "strides": (1, 1), "pads": (1, 1, 1, 1)}
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
# The row and the column of zeros that are appended to the small image.
_OUTSIDE = -1


def _sources(emit: Emitter, resize: ir.Node, axis: int) -> list[ir.Value]:
    """For each tap along one axis, where in the small image it lies at each position of the large one."""
    image, extent = inputs_of(resize)
    zero, one = (emit.constant(np.array(number, np.int64)) for number in (0, 1))
    before = emit.op("Squeeze", emit.shape_tensor([sizes_of(image)[axis]]))
    if extent.const_value is not None and dtype_of(extent).is_floating_point():
        after = emit.op("Mul", before, emit.constant(np.array(extent.const_value.numpy()[axis], np.int64)))
    else:
        after = emit.op("Gather", extent, emit.constant(np.array(axis, np.int64)))
    nearest = emit.op("Div", emit.op("Mul", emit.op("Range", zero, after, one), before), after)
    outside = emit.ints(_OUTSIDE)
    padded = emit.op("Concat", outside, nearest, outside, axis=0)
    return [
        emit.op("Slice", padded, emit.ints(0), emit.ints(-2)),
        nearest,
        emit.op("Slice", padded, emit.ints(2), emit.ints(np.iinfo(np.int64).max)),
    ]


def _spread(emit: Emitter, parts: Iterable[ir.Value], sources: Sequence[ir.Value], axis: int) -> ir.Value:
    # onnxruntime works back from a node's latest input: with the sums last, it holds two terms at a time.
    terms = [emit.op("Gather", *pair, axis=axis) for pair in zip(parts, sources, strict=True)]
    return reduce(partial(emit.op, "Add"), terms)


def _padded_pixels(emit: Emitter, image: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The image with its channels last, and one more row and column."""
    batch, channels, *sides = sizes_of(image)
    pixels = emit.cast(emit.transpose(image, *CHANNELS_LAST), dtype)
    larger = [side + 1 if isinstance(side, int) else Dim(f"( {side} ) + 1") for side in sides]
    return emit.op("Pad", pixels, emit.ints(0, 0, 0, 0, 0, 1, 1, 0), shape=(batch, *larger, channels))


class UpsamplingReorderingPass(NodePass):
    """Sums `groups` groups of channels in turn, which lowers the memory that large images take."""

    def __init__(self, groups: int) -> None:
        self.groups = groups

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if (
            node.op_type != "Conv"
            or {name: tuple(np.ravel(value)) for name, value in attributes_of(node).items()} != _PLAIN_3X3
        ):
            return False
        large, *parameters = inputs_of(node)
        resize, weights = large.producer(), [weight for each in parameters if (weight := weight_of(each))]
        if resize is not None and resize.op_type == "Cast":
            resize = inputs_of(resize)[0].producer()
        if resize is None or resize.op_type != "Resize" or len(weights) != len(parameters):
            return False

        rows, columns = (_sources(emit, resize, axis) for axis in (2, 3))
        pixels = _padded_pixels(emit, inputs_of(resize)[0], dtype_of(large))
        batch, channels, *sides = sizes_of(node.outputs[0])
        assert isinstance(channels, int)

        def convolve(kernel: Weight, bias: Weight | None = None) -> ir.Value:
            count = kernel.shape[0]
            taps = kernel.reshape(count, -1, _TAPS).transpose(2, 0, 1)

            def product(tap: int) -> ir.Value:
                # The middle tap never lies outside the image, so it can carry the bias.
                matrix = taps.rows(tap, tap + 1).reshape(count, -1)
                return Linear(pixels, matrix, bias if tap == _TAPS // 2 else None, emit.scope).emit(emit)

            tall = (_spread(emit, map(product, range(column, _TAPS, 3)), rows, 1) for column in range(3))
            total = _spread(emit, tall, columns, 2)
            return emit.op("Transpose", total, perm=list(_TO_CHANNELS_FIRST), shape=(batch, count, *sides))

        width = math.ceil(channels / self.groups)
        groups = [
            convolve(*(weight.rows(start, min(start + width, channels)) for weight in weights))
            for start in range(0, channels, width)
        ]
        replace(node, [emit.op("Concat", *groups, axis=1) if groups[1:] else groups[0]])
        return True
