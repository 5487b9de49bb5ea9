"""Computes, while tracing, the operations whose arguments are all known.

Floats are held in double precision. Rounded to fp32 at the end, they are the same on every CPU, which the
results of a vectorized fp32 `exp` are not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch.utils._pytree import tree_map

from publisher.graph.tracing.operand import Operand, UnsupportedError

TORCH_TYPES = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
}
_ONNX_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    if dtype not in _ONNX_TYPES:
        raise UnsupportedError(f"the type {dtype}")
    return _ONNX_TYPES[dtype]


def constant_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Operand:
    """`dtype` is the type that the module sees, where `tensor` has more digits than that."""
    if tensor.is_meta:
        raise UnsupportedError("a buffer that has no value")
    declared = onnx_type(dtype or tensor.dtype)
    array = np.array((tensor.double() if tensor.is_floating_point() else tensor).numpy(), order="C")
    return Operand(array, declared, array.shape, tuple(range(array.ndim)))


def can_fold(operation: Any, arguments: Sequence[Any]) -> bool:
    """Whether the operation gives the same result at every run."""
    is_arbitrary = torch.Tag.nondeterministic_seeded in operation.tags or "empty" in operation.__name__
    return not is_arbitrary and all(
        each.is_constant if isinstance(each, Operand) else not isinstance(each, sympy.Basic)
        for each in arguments
    )


def _run(operation: Any, given: list[Any], named: dict[str, Any], *, in_double: bool) -> Any:
    def real(each: Any) -> Any:
        if isinstance(each, torch.dtype) and each.is_floating_point and in_double:
            return torch.float64
        if not isinstance(each, Operand):
            return each
        tensor = torch.tensor(each.source).permute([each.order.index(axis) for axis in range(each.rank)])
        return (tensor if in_double else tensor.to(TORCH_TYPES[each.dtype])).contiguous()

    return operation(*tree_map(real, given), **tree_map(real, named))


def fold(operation: Any, given: list[Any], named: dict[str, Any]) -> Any:
    """The operation's result. One run gives its types, and another the digits of its floats."""

    def combine(usual: Any, exact: Any) -> Any:
        if not isinstance(usual, torch.Tensor):
            return usual
        return constant_of(exact if usual.is_floating_point() else usual, usual.dtype)

    return tree_map(combine, *(_run(operation, given, named, in_double=each) for each in (False, True)))
