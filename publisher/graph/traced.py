"""What stands in for a tensor while a module's own `forward` runs: each operation on it emits nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
import torch.nn.functional as F

from publisher.errors import BuildError
from publisher.graph.emitter import FP32, Dim, Size, dtype_of

if TYPE_CHECKING:
    from publisher.graph.tracer import Tracer

CHANNELS_FIRST = (0, 1, 2, 3)
CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Traced:
    """`shape` is what the module sees; axis i of `value` holds its axis `order[i]`.

    A permutation only changes `order`, and an operator transposes when it needs another one. So a graph of
    channels-last operators gets no Transpose between them, though diffusers thinks in channels-first.
    """

    tracer: "Tracer"
    value: ir.Value
    shape: tuple[Size, ...]
    order: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> ir.DataType:
        return dtype_of(self.value)

    def laid_out(self, order: Sequence[int] | None = None) -> ir.Value:
        """The value with its axes in this order, by default the module's."""
        order = order or range(self.ndim)
        return self.tracer.transpose(self.value, *(self.order.index(axis) for axis in order))

    def holding(self, value: ir.Value) -> "Traced":
        return replace(self, value=value)

    def cast(self, dtype: ir.DataType) -> "Traced":
        return self.holding(self.tracer.cast(self.value, dtype))

    def to(self, *args: Any, **kwargs: Any) -> "Traced":
        # Precision is the tracer's choice: each layer casts to the type that it computes in.
        return self

    def contiguous(self) -> "Traced":
        return self

    def permute(self, *axes: int) -> "Traced":
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, order=tuple(axes.index(axis) for axis in self.order))

    def reshape(self, *sizes: Any) -> "Traced":
        shape: tuple[Size, ...] = sizes[0] if isinstance(sizes[0], tuple) else sizes
        if shape[-1] == -1:
            shape = (*shape[:-1], _fixed_factor(self.shape) // _fixed_factor(shape[:-1]))
        return self.tracer.wrap(self.tracer.reshape(self.laid_out(), shape), shape)

    def flatten(self) -> "Traced":
        return self.reshape(reduce(mul, self.shape))

    def chunk(self, chunks: int, dim: int) -> list["Traced"]:
        axis = dim % self.ndim
        parts = self.tracer.split(self.value, chunks, self.order.index(axis))
        shape = tuple(size // chunks if at == axis else size for at, size in enumerate(self.shape))  # type: ignore[operator]
        return [replace(self, value=part, shape=shape) for part in parts]

    def __getitem__(self, index: tuple[slice | None, ...]) -> "Traced":
        if any(entry not in (None, slice(None)) for entry in index):
            raise self.tracer.unsupported(f"indexing by {index}")
        sizes = iter(self.shape)
        return self.reshape(*(1 if entry is None else next(sizes) for entry in index), *sizes)

    def unary(self, operator: str, **attributes: Any) -> "Traced":
        operand = self.cast(self.tracer.promoted(self))
        return self.holding(self.tracer.elementwise(operator, operand.value, **attributes))

    def binary(self, operator: str, other: "Traced | float") -> "Traced":
        tracer = self.tracer
        if not isinstance(other, Traced):
            value = self.cast(tracer.promoted(self)).value
            return self.holding(tracer.elementwise(operator, value, tracer.scalar(other, value)))
        dtype = tracer.promoted(self, other)
        shape = tuple(b if a == 1 else a for a, b in zip(self.shape, other.shape, strict=True))
        order = self.order if shape == self.shape else other.order
        operands = (operand.cast(dtype).laid_out(order) for operand in (self, other))
        return tracer.wrap(tracer.op(operator, *operands), shape, order)

    def __add__(self, other: "Traced | float") -> "Traced":
        return self.binary("Add", other)

    def __sub__(self, other: "Traced | float") -> "Traced":
        return self.binary("Sub", other)

    def __mul__(self, other: "Traced | float") -> "Traced":
        return self if other == 1 else self.binary("Mul", other)

    def __truediv__(self, other: "Traced | float") -> "Traced":
        return self if other == 1 else self.binary("Div", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self.tracer.unsupported(f"Tensor.{name}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FUNCTIONS:
            raise BuildError(f"The network calls torch's {func.__name__}, which publisher cannot export.")
        return _FUNCTIONS[func](*args, **(kwargs or {}))


def _fixed_factor(shape: Sequence[Size]) -> int:
    return math.prod(size if isinstance(size, int) else size.factor for size in shape)


def concatenate(parts: Sequence[Traced], dim: int = 0) -> Traced:
    first = parts[0]
    tracer, axis = first.tracer, dim % first.ndim
    dtype = FP32 if any(part.dtype == FP32 for part in parts) else first.dtype
    values = (part.cast(dtype).laid_out(first.order) for part in parts)
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)  # type: ignore[misc]
    return tracer.wrap(tracer.op("Concat", *values, axis=first.order.index(axis)), shape, first.order)


def pad(image: Traced, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Traced:
    if mode != "constant" or value:
        raise image.tracer.unsupported(f"{mode} padding with {value}")
    before, after = (0, 0, pad[2], pad[0]), (0, 0, pad[3], pad[1])
    shape = [
        size + extra if isinstance(size, int) else Dim(f"({size}+{extra})") if extra else size
        for size, extra in zip(image.shape, map(sum, zip(before, after, strict=True)), strict=True)
    ]
    pads = image.tracer.ints(*(side[axis] for side in (before, after) for axis in image.order))
    return image.tracer.wrap(image.tracer.op("Pad", image.value, pads), shape, image.order)


def _gelu(operand: Traced, approximate: str = "none") -> Traced:
    if approximate != "none":
        raise operand.tracer.unsupported(f"the {approximate} approximation of GELU")
    return operand.unary("ms.Gelu")


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    torch.cat: concatenate,
    torch.concat: concatenate,
    torch.chunk: Traced.chunk,
    F.pad: pad,
    F.gelu: _gelu,
    F.dropout: lambda operand, *args, **kwargs: operand,
    F.relu: lambda operand, inplace=False: operand.unary("Relu"),
    F.silu: lambda operand, inplace=False: operand.unary("ms.QuickGelu", alpha=1.0),
    F.mish: lambda operand, inplace=False: operand * operand.unary("Softplus").unary("Tanh"),
}
