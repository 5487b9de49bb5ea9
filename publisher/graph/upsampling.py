"""Upsample2D: nearest neighbours, then a 3x3 convolution.

Each tap of a kernel is a matrix product pixel by pixel, and that commutes with repeating pixels. Multiplying
first takes a quarter of the arithmetic. The nine products are then enlarged, shifted and added.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import Size
from publisher.graph.layers import project
from publisher.graph.traced import CHANNELS_LAST, Traced, concatenate, pad
from publisher.graph.tracer import Layer, Tracer

_TAPS = 9
# The row and the column of zeros that are appended to the small image.
_OUTSIDE = -1
# The decoder's images set its peak memory, so it sums this many groups of channels in turn.
_DECODER_GROUPS = 4


def _resize(tracer: Tracer, image: Traced, sides: Sequence[Size], doubled: bool) -> Traced:
    order, shape = tracer.image_order, (*image.shape[:2], *sides)
    if doubled:
        extent = [None, tracer.constant(np.array([1, 1, 2, 2], np.float32)[list(order)])]
    else:
        extent = [None, None, tracer.shape_tensor([shape[axis] for axis in order])]
    value = tracer.op(
        "Resize",
        image.laid_out(order),
        *extent,
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    return tracer.wrap(value, shape, order)


def _sources(tracer: Tracer, small: Size, large: Size | None) -> list[ir.Value]:
    """For each tap along one axis, where in the small image it lies at each position of the large one."""
    zero, one, two = (tracer.constant(np.array(number, np.int64)) for number in range(3))
    before = tracer.op("Squeeze", tracer.shape_tensor([small]))
    after = tracer.op("Squeeze", tracer.shape_tensor([large])) if large else tracer.op("Mul", before, two)
    nearest = tracer.op("Div", tracer.op("Mul", tracer.op("Range", zero, after, one), before), after)
    outside = tracer.ints(_OUTSIDE)
    padded = tracer.op("Concat", outside, nearest, outside, axis=0)
    return [
        tracer.op("Slice", padded, tracer.ints(0), tracer.ints(-2)),
        nearest,
        tracer.op("Slice", padded, tracer.ints(2), tracer.ints(np.iinfo(np.int64).max)),
    ]


def _spread(tracer: Tracer, parts: Iterable[ir.Value], sources: Sequence[ir.Value], axis: int) -> ir.Value:
    # onnxruntime works back from a node's latest input: with the sums last, it holds two terms at a time.
    terms = [tracer.op("Gather", *pair, axis=axis) for pair in zip(parts, sources, strict=True)]
    return reduce(partial(tracer.op, "Add"), terms)


def _convolve_then_enlarge(
    tracer: Tracer, conv: Any, image: Traced, sides: Sequence[Size], doubled: bool
) -> Traced:
    rows, columns = map(partial(_sources, tracer), image.shape[2:], [None, None] if doubled else sides)
    pixels = pad(image, (0, 1, 0, 1)).permute(*CHANNELS_LAST)
    width = math.ceil(conv.out_channels / (_DECODER_GROUPS if tracer.spec.component == "vae_decoder" else 1))

    def channels_from(start: int) -> Traced:
        count = min(width, conv.out_channels - start)
        kernel, bias = (tracer.weights[each].rows(start, start + count) for each in (conv.weight, conv.bias))
        taps = kernel.reshape(count, -1, _TAPS).transpose(2, 0, 1)

        def product(tap: int) -> ir.Value:
            # The middle tap never lies outside the image, so it can carry the bias.
            matrix = taps.rows(tap, tap + 1).reshape(count, -1)
            return project(tracer, pixels, matrix, bias if tap == _TAPS // 2 else None).value

        tall = (_spread(tracer, map(product, range(column, _TAPS, 3)), rows, 1) for column in range(3))
        shape = (image.shape[0], count, *sides)
        total = tracer.wrap(_spread(tracer, tall, columns, 2), shape, CHANNELS_LAST)
        return tracer.wrap(total.laid_out(), shape)

    groups = [channels_from(start) for start in range(0, conv.out_channels, width)]
    return concatenate(groups, dim=1) if groups[1:] else groups[0]


def upsample(tracer: Tracer, module: Any, image: Traced, output_size: Sequence[Size] | None = None) -> Traced:
    if module.norm is not None or module.use_conv_transpose or not module.interpolate:
        raise tracer.unsupported("upsampling other than by nearest neighbours")
    sides, doubled = output_size or [side * 2 for side in image.shape[2:]], not output_size
    if module.use_conv and tracer.target.enlarges_last:
        with tracer.inside(module.conv):
            return _convolve_then_enlarge(tracer, module.conv, image, sides, doubled)
    larger = _resize(tracer, image, sides, doubled)
    return module.conv(larger) if module.use_conv else larger


UPSAMPLING_LAYERS: dict[str, Layer] = {"Upsample2D": upsample}
