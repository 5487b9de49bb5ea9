"""Traces one call of a module, from the graph's inputs to its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from publisher.errors import BuildError
from publisher.graph.emitter import FLOAT_TYPES
from publisher.graph.tracing.dispatch import Dispatcher, TracedTensor, operand_of
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.tracer import Tracer
from publisher.template import GraphSpec


@dataclass(frozen=True)
class Input:
    """`shape` has numbers and run-time sizes. With no `dtype`, it has the variant's float type."""

    name: str
    shape: Sequence[Any]
    dtype: ir.DataType | None = None


@dataclass(frozen=True)
class Call:
    """One way of calling a network, which becomes one graph.

    `run` takes the module and the inputs by name, and gives its results by name. The checks call it too,
    with real tensors. `inputs` declares the graph's inputs.
    `prepare` may change the tracer's attributes and the module before the trace.

    A result is an output of the graph if `is_output` says so. Those in `inner` stay inside the graph under
    their names, where the checks compare them. With no `output_type`, outputs have the variant's float type.
    Where the library's `forward` cannot be traced, `reference` calls it for the checks, in place of `run`.
    """

    run: Callable[..., Mapping[str, torch.Tensor]]
    inputs: Callable[[GraphSpec, RunTimeSizes], Sequence[Input]]
    prepare: Callable[[Tracer, Any], None] = field(default=lambda tracer, module: None)
    is_output: Callable[[GraphSpec, str], bool] = field(default=lambda spec, name: True)
    inner: tuple[str, ...] = ()
    output_type: ir.DataType | None = None
    reference: Callable[..., Mapping[str, torch.Tensor]] | None = None


def _forward(tracer: Tracer, module: Any, forward: Any, /, *arguments: Any, **named: Any) -> Any:
    """After an error the tracer stays inside the module, so that the message can name it."""
    outer = tracer.module
    tracer.enter(module)
    result = forward(*arguments, **named)
    tracer.enter(outer)
    return result


def _instrument(tracer: Tracer, root: Any) -> None:
    """Make each module announce itself, and put traced tensors in place of its parameters and buffers."""
    for module in tracer.scopes:
        tracer.enter(module)
        module.forward = partial(_forward, tracer, module, module.forward)
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            weight = tracer.weights[parameter]
            operand = Operand(weight, tracer.dtype, weight.shape, tuple(range(len(weight.shape))))
            module._parameters[name] = TracedTensor.of(tracer, operand)
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if not buffer.is_meta:
                module._buffers[name] = TracedTensor.of(tracer, operand_of(buffer))
    tracer.enter(root)


def _add_input(tracer: Tracer, declared: Input) -> TracedTensor:
    value = ir.val(declared.name, declared.dtype or FLOAT_TYPES[tracer.spec.io_precision])
    tracer.graph.inputs.append(value)
    return TracedTensor.of(tracer, tracer.result(value, operand_of(declared.shape)))


def _add_output(tracer: Tracer, name: str, operand: Operand, dtype: ir.DataType | None) -> None:
    dtype = (
        dtype or FLOAT_TYPES[tracer.spec.io_precision] if operand.dtype.is_floating_point() else operand.dtype
    )
    value = tracer.value(operand, dtype)
    if value.producer() is None or value.is_graph_output():
        value = tracer.copy(value)
    value.name = name
    tracer.graph.outputs.append(value)


def _trace(tracer: Tracer, module: Any, call: Call) -> None:
    declared = call.inputs(tracer.spec, tracer.sizes)
    call.prepare(tracer, module)
    _instrument(tracer, module)
    inputs = {each.name: _add_input(tracer, each) for each in declared}
    with Dispatcher(tracer):
        results = call.run(module, **inputs)
    for name, tensor in results.items():
        if name in call.inner:
            tracer.value(operand_of(tensor)).name = name
        elif call.is_output(tracer.spec, name):
            _add_output(tracer, name, operand_of(tensor), call.output_type)


def trace(spec: GraphSpec, module: Any, names: Mapping[Any, str], call: Call) -> Tracer:
    """The tracer, with the graph of the call in it. The module is of no use afterwards."""
    tracer = Tracer(spec, module, names)
    try:
        with torch.inference_mode():
            _trace(tracer, module, call)
    except (UnsupportedError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, GuardOnDataDependentSymNode):
            what = f"the value of a size known only at run time, in `{tracer.sizes.name_of(error.cond)}`"
        elif isinstance(error, UnsupportedError):
            what = str(error)
        else:
            what = f"{type(tracer.module).__name__} ({error})"
        where = ".".join(filter(None, (spec.component, tracer.scope)))
        raise BuildError(f"{where} uses {what}, which publisher cannot export.") from error
    return tracer
