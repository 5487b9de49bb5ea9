"""Lazy views of stored tensors, and the renaming of their modules."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from publisher.arrays import Array
from publisher.checkpoint import StoredTensor, Tensors


def _viewed(tensor: StoredTensor, view: Callable[..., Array], argument: object) -> Array:
    return np.ascontiguousarray(view(tensor.read(), argument))


def reshaped(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    return StoredTensor(shape, partial(_viewed, tensor, np.reshape, shape))


def transposed(tensor: StoredTensor) -> StoredTensor:
    return StoredTensor(tensor.shape[::-1], partial(_viewed, tensor, np.transpose, None))


def rows(tensor: StoredTensor, start: int, stop: int) -> StoredTensor:
    if tensor.rows:
        return tensor.rows(start, stop)
    shape, mapped = (stop - start, *tensor.shape[1:]), tensor.map
    read = partial(_viewed, tensor, np.ndarray.__getitem__, slice(start, stop))
    return StoredTensor(shape, read, (lambda: mapped()[start:stop]) if mapped else None)


def with_halves_swapped(tensor: StoredTensor) -> StoredTensor:
    """With the second half of its rows before the first."""
    return StoredTensor(tensor.shape, lambda: np.roll(tensor.read(), tensor.shape[0] // 2, axis=0))


def size_of(tensors: Tensors, name: str, axis: int) -> int | None:
    """The size of one axis of a tensor, if there is such a tensor and axis."""
    return tensors[name].shape[axis] if name in tensors and len(tensors[name].shape) > axis else None


def as_linear(tensor: StoredTensor) -> StoredTensor:
    """A 1x1 convolution's weight as the matrix that it is. Anything else stays as it is."""
    return reshaped(tensor, tensor.shape[:2]) if tensor.shape[2:] == (1, 1) else tensor


def as_convolution(tensor: StoredTensor) -> StoredTensor:
    return reshaped(tensor, (*tensor.shape, 1, 1)) if len(tensor.shape) == 2 else tensor


def under(tensors: Tensors, *prefixes: str) -> Tensors:
    """The tensors below the first of the prefixes that has any, without it."""
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}:
            return found
    return {}


def with_prefix_replaced(name: str, prefixes: Mapping[str, str]) -> str:
    parts = name.split(".", 8)
    for length in range(len(parts), 0, -1):
        if (prefix := ".".join(parts[:length])) in prefixes:
            return prefixes[prefix] + name[len(prefix) :]
    return name
