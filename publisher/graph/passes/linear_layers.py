"""Finds a linear layer in a graph, and emits one: a MatMul by a weight, and the Add of its bias."""

from dataclasses import dataclass

import onnx_ir as ir

from publisher.graph.emitter import Emitter, dtype_of, scope_of, sizes_of, weight_of
from publisher.template import Weight


@dataclass(frozen=True)
class Linear:
    """`matrix` has a row for each result, as torch stores it. `scope` is the layer's module."""

    source: ir.Value
    matrix: Weight
    bias: Weight | None
    scope: str

    def emit(self, emit: Emitter) -> ir.Value:
        outer, emit.scope = emit.scope, self.scope
        dtype, shape = dtype_of(self.source), (*sizes_of(self.source)[:-1], self.matrix.shape[0])
        result = emit.op("MatMul", self.source, emit.weight(self.matrix.transpose(1, 0), dtype), shape=shape)
        if self.bias:
            result = emit.elementwise("Add", result, emit.weight(self.bias, dtype))
        emit.scope = outer
        return result


def _has_one_use(value: ir.Value | None) -> bool:
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


def _producer_with_weight(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type and weight_of(node.inputs[1]) else None


def linear_giving(value: ir.Value | None) -> Linear | None:
    """The layer that gives the value."""
    addition = _producer_with_weight(value, "Add")
    if addition and not _has_one_use(addition.inputs[0]):
        return None
    bias = weight_of(addition.inputs[1]) if addition else None
    product = _producer_with_weight(addition.inputs[0] if addition else value, "MatMul")
    source, transposed = (product.inputs[0], weight_of(product.inputs[1])) if product else (None, None)
    if not product or source is None or transposed is None or len(transposed.shape) != 2:
        return None
    if bias and bias.shape != transposed.shape[1:]:
        return None
    return Linear(source, transposed.transpose(1, 0), bias, scope_of(product))


def linear_before(value: ir.Value | None) -> Linear | None:
    """The layer that gives the value, if the value has only one use."""
    return linear_giving(value) if _has_one_use(value) else None


def bias_after(product: ir.Node) -> ir.Node | None:
    """The node that adds a bias to this one's result, if that is its only use."""
    (result,) = product.outputs
    users = result.consumers()
    if len(users) != 1 or users[0].op_type != "Add" or result.is_graph_output():
        return None
    bias = weight_of(users[0].inputs[1])
    return users[0] if bias and bias.shape == sizes_of(result)[-1:] else None
