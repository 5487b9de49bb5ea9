"""A tensor as the operations see it while a module is traced."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from publisher.arrays import Array
from publisher.graph.tracing.sizes import Extent
from publisher.template import Weight

CHANNELS_FIRST = (0, 1, 2, 3)
CHANNELS_LAST = (0, 2, 3, 1)


class UnsupportedError(Exception):
    """An operation is used in a way that has no nodes here. The text ends the sentence "... uses"."""


@dataclass(frozen=True, eq=False)
class Operand:
    """`source` is a value in the graph, or a weight or constant that is not in the graph yet.

    `shape` is what the module sees, and axis i of the source holds its axis `order[i]`. A permutation only
    changes `order`, and an operator transposes when it needs another one. So a graph of channels-last
    operators gets no Transpose between them, though diffusers thinks in channels-first.
    """

    source: ir.Value | Weight | Array
    dtype: ir.DataType
    shape: tuple[Extent, ...]
    order: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.source, np.ndarray)

    @property
    def is_activation(self) -> bool:
        return isinstance(self.source, ir.Value)

    def axis(self, dim: int) -> int:
        """torch's number of an axis, which may count from the end, as one that counts from 0."""
        if not -self.rank <= dim < self.rank:
            raise UnsupportedError(f"axis {dim} of a tensor that has {self.rank}")
        return dim % self.rank

    def fixed_size(self, dim: int) -> int:
        size = self.shape[dim]
        if not isinstance(size, int):
            raise UnsupportedError(f"a size known only at run time for axis {dim}, which must be fixed")
        return size

    def resized(self, axis: int, size: Extent) -> tuple[Extent, ...]:
        """The shape, with another size along one axis."""
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def permuted(self, *axes: int) -> "Operand":
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, order=tuple(axes.index(axis) for axis in self.order))
