"""Converts an fp32 graph that we did not make to fp16, leaving in fp32 what fp16 cannot hold."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from publisher.checkpoint import Tensors
from publisher.graph.emitter import FP16, FP32, UNROUNDED, Emitter, scope_of
from publisher.sources.formats.onnx_export.foreign_graph import placeholder

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_MOVING = {
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "GatherND",
    "Identity",
    "Pad",
    "Reshape",
    "Resize",
}
_MOVING |= {"Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "Where"}
_ELEMENTWISE = {"Add", "Div", "Erf", "Gelu", "Mul", "Relu", "Sigmoid", "Softmax", "Sub", "Tanh"}
# Every other operator stays in fp32, and so do the squares, means and roots of a norm that is spelled out.
_HALVED = {*_PRODUCTS, *_MOVING, *_ELEMENTWISE, "LayerNormalization"}
# This one too, since its statistics overflow on some providers; yet its result is an activation.
_WIDE_NORM = "InstanceNormalization"
_SINUSOID_INPUTS = ("timestep", "time_ids")
_SMALLEST_WEIGHT = 1024
_RANGE = np.finfo(np.float16)


def _operands(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The fp32 inputs that take the node's type, which Resize's scales do not."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [(at, value) for at, value in enumerate(inputs) if value is not None and value.dtype == FP32]


def _is_weight(value: ir.Value, node: ir.Node) -> bool:
    tensor = value.const_value
    return (
        tensor is not None
        and len(tensor.shape) > 1
        and math.prod(tensor.shape.numpy()) >= _SMALLEST_WEIGHT
        and node.op_type in (*_PRODUCTS, "Gather", "Identity", "Transpose")
    )


def _fits(value: ir.Value) -> bool:
    """Whether fp16 can hold a constant such as an epsilon or a mask. The writer answers for the weights."""
    if value.const_value is None or isinstance(value.const_value, ir.ExternalTensor):
        return True
    peak = float(np.abs(value.const_value.numpy()).max(initial=0))
    return peak == 0 or float(_RANGE.smallest_normal) <= peak <= float(_RANGE.max)


def _attention_scores(graph: ir.Graph) -> set[ir.Node]:
    """Each Softmax, and all that leads to it from the product of queries and keys."""
    found: set[ir.Node] = set()
    pending = [node for node in graph if node.op_type == "Softmax"]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            producers = (value.producer() for _, value in _operands(node) if node.op_type not in _PRODUCTS)
            pending += filter(None, producers)
    return found


def _nodes_to_halve(graph: ir.Graph, is_kept: Callable[[str], bool], wide_scores: bool) -> set[ir.Node]:
    """The nodes on the activations' path. Arithmetic on timesteps, shapes and constants is not on it."""
    activations = {value for value in graph.inputs if value.name not in _SINUSOID_INPUTS}
    scores = _attention_scores(graph) if wide_scores else set()
    halved: set[ir.Node] = set()
    # Results of the modules kept in fp32, which are narrowed no sooner than they are computed with.
    wide: set[ir.Value] = set()
    for node in graph:
        operands = [value for _, value in _operands(node)]
        if not any(value in activations or _is_weight(value, node) for value in operands):
            continue
        if node.op_type in _HALVED or node.op_type == _WIDE_NORM or node.domain:
            activations.update(node.outputs)
        if node.domain or node.op_type not in _HALVED or any(output.dtype != FP32 for output in node.outputs):
            continue
        moves_wide = node.op_type in _MOVING and not wide.isdisjoint(operands)
        if moves_wide or node in scores or is_kept(scope_of(node)) or not all(map(_fits, operands)):
            wide.update(node.outputs)
        else:
            halved.add(node)
    return halved


def _narrowed_constant(graph: ir.Graph, tensors: Tensors, value: ir.Value) -> ir.Value:
    tensor, name, meta = value.const_value, f"{value.name}.fp16", {}
    assert tensor is not None
    assert value.name
    if stored := tensors.get(value.name):
        tensors[name] = stored
        tensor = placeholder(name, FP16, stored.shape)
    else:
        meta[UNROUNDED] = tensor.tobytes()
        tensor = ir.tensor(tensor.numpy().astype(np.float16), name=name)
    narrowed = ir.val(name, FP16, tensor.shape.numpy(), const_value=tensor)
    narrowed.meta.update(meta)
    graph.register_initializer(narrowed)
    return narrowed


def _halve(graph: ir.Graph, tensors: Tensors, halved: set[ir.Node]) -> None:
    emit = Emitter(graph)
    narrowed: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node in halved]:
        for at, value in _operands(node):
            if value not in narrowed:
                with emit.before(node):
                    narrowed[value] = (
                        _narrowed_constant(graph, tensors, value)
                        if value.is_initializer()
                        else emit.cast(value, FP16)
                    )
            node.replace_input_with(at, narrowed[value])
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(FP16))
        for output in node.outputs:
            output.dtype = FP16
            wide_uses = [
                (user, at) for user, at in output.uses() if user not in halved and user.op_type != "Shape"
            ]
            if wide_uses:
                with emit.after(node):
                    widened = emit.cast(output, FP32)
                for user, at in wide_uses:
                    user.replace_input_with(at, widened)


class HalvingPass(ir.passes.InPlacePass):
    """Converts the graph to fp16. Inputs keep their type; outputs may become fp16.

    `tensors` gains the fp16 initializers' names. `is_kept` says which modules stay in fp32, and
    `wide_scores` whether attention scores do.
    """

    def __init__(self, tensors: Tensors, is_kept: Callable[[str], bool], *, wide_scores: bool) -> None:
        self._tensors, self._is_kept, self._wide_scores = tensors, is_kept, wide_scores

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        halved = _nodes_to_halve(model.graph, self._is_kept, self._wide_scores)
        _halve(model.graph, self._tensors, halved)
        return ir.passes.PassResult(model, bool(halved))
