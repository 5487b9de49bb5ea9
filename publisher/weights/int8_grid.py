"""The int8 grid of a weight matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST_STEP = 1e-8


def int8_steps(matrix: NDArray[Any]) -> NDArray[np.float32]:
    """For each row, the size of one step.

    Without VNNI, x86 adds two neighbouring products in 16 bits and saturates. So no weight and no sum of
    neighbours may pass 127 steps (128 once rounded). That costs half a bit; 7-bit weights cost one.
    """
    pairs = matrix[:, 1:] + matrix[:, :-1]
    ends = [end for part in (matrix, pairs) for end in (part.max(1, initial=0), -part.min(1, initial=0))]
    return np.maximum(np.max(ends, axis=0) / np.float32(127), _SMALLEST_STEP).astype(np.float32)  # type: ignore[no-any-return]


def per_step(array: NDArray[Any], steps: NDArray[Any]) -> NDArray[Any]:
    """`steps` has one entry for each row."""
    return array / steps.reshape(-1, *[1] * (array.ndim - 1))  # type: ignore[no-any-return]


def in_steps(array: NDArray[Any], steps: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers, still as floats."""
    counts = per_step(array, steps)
    return np.rint(counts, out=counts)  # type: ignore[no-any-return]
