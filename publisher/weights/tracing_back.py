"""Puts a weight's values back in the places that they have in the checkpoint's tensors."""

from collections.abc import Iterator

import numpy as np

from publisher.arrays import Array
from publisher.template import Weight


def traced_back(weight: Weight, array: Array, tensor: str) -> Iterator[Array]:
    """For each use that the weight makes of the named tensor, that tensor as `array` has it.

    The weight must be a rearrangement. What it leaves out of the tensor is NaN.
    """
    if weight.op == "load":
        yield from [array] if weight.name == tensor else []
        return
    shape = weight.operands[0].shape
    match weight.op:
        case "rows":
            parts = [np.full(shape, np.nan, array.dtype)]
            parts[0][slice(*weight.indices)] = array
        case "reshape":
            parts = [array.reshape(shape)]
        case "transpose":
            parts = [array.transpose(np.argsort(weight.indices).tolist())]
        case "pad":
            parts = [array[tuple(map(slice, shape))]]
        case "scale":
            parts = [array / np.float32(weight.factor)]
        case _:
            assert weight.op == "concat", weight.op
            (axis,) = weight.indices
            parts = np.split(
                array, np.cumsum([each.shape[axis] for each in weight.operands[:-1]], dtype=int), axis
            )
    for operand, part in zip(weight.operands, parts, strict=True):
        yield from traced_back(operand, part, tensor)
