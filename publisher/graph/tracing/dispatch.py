"""Catches each ATen operation that a module calls, and hands it to its function in the table."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from publisher.graph.ops.table import OPERATIONS
from publisher.graph.tracing.constants import TORCH_TYPES, can_fold, constant_of, fold
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.sizes import simplified
from publisher.graph.tracing.tracer import Tracer


@dataclass
class _Memory:
    """What a tensor and its views have in common. `writes` counts the operations in place."""

    writes: int = 0


class TracedTensor(torch.Tensor):
    """What a module is given in place of a tensor. It has a shape and a type, and no data."""

    operand: Operand
    memory: _Memory
    writes_seen: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(tracer: Tracer, operand: Operand, memory: _Memory | None = None) -> "TracedTensor":
        tensor: TracedTensor = torch.Tensor._make_wrapper_subclass(
            TracedTensor,
            [tracer.sizes.as_torch(size) for size in operand.shape],
            # Real strides would cost symbolic arithmetic at every operation.
            strides=[0] * operand.rank,
            storage_offset=0,
            dtype=TORCH_TYPES[operand.dtype],
            device=torch.device("cpu"),
        )
        tensor.operand, tensor.memory = operand, memory or _Memory()
        tensor.writes_seen = tensor.memory.writes
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnsupportedError("a traced tensor after its trace")

    def contiguous(self, memory_format: Any = None) -> Any:
        # torch would first reason about the strides, which takes longer than all the rest of a trace.
        return torch.ops.aten.contiguous.default(self)


def operand_of(argument: Any) -> Any:
    """A tensor or a size as the operations take it. Anything else stays as it is."""
    if isinstance(argument, TracedTensor):
        if argument.writes_seen != argument.memory.writes:
            raise UnsupportedError("a tensor that was changed in place through another view of it")
        return argument.operand
    if isinstance(argument, torch.Tensor):
        return constant_of(argument)
    if isinstance(argument, torch.SymFloat | torch.SymBool):
        raise UnsupportedError("a number that is computed from a size known only at run time")
    if isinstance(argument, list | tuple):
        return [operand_of(each) for each in argument]
    return simplified(argument.node.expr) if isinstance(argument, torch.SymInt) else argument


@functools.cache
def _parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _emit(tracer: Tracer, operation: Any, name: str, given: list[Any], named: dict[str, Any]) -> Any:
    """The first argument is passed by position, and each other by its name in the operation's schema."""
    function = OPERATIONS.get(name)
    if function is None:
        raise UnsupportedError(f"the operation aten.{name}")
    schema = {argument.name: argument for argument in operation._schema.arguments}
    arguments = dict(zip(schema, given, strict=False)) | named
    first = arguments.pop(next(iter(schema)))
    for key in arguments.keys() - _parameters_of(function):
        if not schema[key].has_default_value() or arguments.pop(key) != schema[key].default_value:
            raise UnsupportedError(f"the argument `{key}` of aten.{name}")
    return function(tracer, first, **arguments)


class Dispatcher(TorchDispatchMode):
    """Use it in inference mode, where torch does not break `linear` and its like into smaller operations."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = operand_of(args)
        named = {key: operand_of(value) for key, value in (kwargs or {}).items()}
        # `add_` is `add` with its result written to the first argument.
        packet, _, overload = func.__name__.partition(".")
        name = packet.removesuffix("_") + ("" if overload == "default" else f".{overload}")
        if can_fold(func, tree_leaves((given, named))):
            result = fold(func, given, named)
        else:
            result = _emit(self.tracer, func, name, given, named)
        if func._schema.is_mutable:
            return self._overwrite(args[0], result)
        # These two may give back their argument itself, and their schemas do not say so.
        is_view = (
            bool(args)
            and isinstance(args[0], TracedTensor)
            and (func.is_view or packet in ("dropout", "type_as"))
        )
        memory = args[0].memory if is_view else None
        return tree_map(
            lambda each: TracedTensor.of(self.tracer, each, memory) if isinstance(each, Operand) else each,
            result,
        )

    def _overwrite(self, tensor: Any, result: Any) -> Any:
        if not isinstance(tensor, TracedTensor) or result.shape != tensor.operand.shape:
            raise UnsupportedError(
                "an operation in place that changes a shape, or is on a tensor from outside"
            )
        tensor.memory.writes += 1
        tensor.operand, tensor.writes_seen = result, tensor.memory.writes
        return tensor
