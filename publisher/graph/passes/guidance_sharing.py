"""Lets the two halves of a guided batch share the attention that comes before the prompt is first read.

Guidance runs the same latents with two prompts. The graph looks for that itself, so that every program gains
and any other batch gives the same results as before.
"""

from functools import reduce

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import BOOL, FP32, INT32, INT64, Emitter, operator_of, replace, sizes_of
from publisher.graph.passes.rewriting import NodePass, attributes_of, inputs_of


def _rows(emit: Emitter, value: ir.Value) -> ir.Value:
    return emit.size_vector(sizes_of(value)[0])


def _half(emit: Emitter, rows: ir.Value) -> ir.Value:
    """Rounded up."""
    return emit.op("Div", emit.op("Add", rows, emit.ints(1)), emit.ints(2))


def _repeated(emit: Emitter, value: ir.Value, period: ir.Value, rows: ir.Value) -> ir.Value:
    """The first `period` rows of the value, over and over."""
    zero, one = (emit.constant(np.array(number, np.int64)) for number in (0, 1))
    places = emit.op("Range", zero, emit.op("Squeeze", rows), one)
    return emit.op("Gather", value, emit.op("Mod", places, period))


def _has_equal_halves(emit: Emitter, value: ir.Value) -> ir.Value:
    """1 or 0."""
    rows, numbers = _rows(emit, value), emit.cast(value, FP32)
    equal = emit.op("Equal", numbers, _repeated(emit, numbers, _half(emit, rows), rows), dtype=BOOL)
    return emit.cast(emit.op("ReduceMin", emit.cast(equal, INT32), keepdims=0), INT64)


class GuidanceSharingPass(NodePass):
    """`prompt` names the input in which the halves differ. Every input has one row, or one for each image."""

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self._read: dict[ir.Value, frozenset[ir.Value]] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        # For each value, the inputs whose numbers it depends on.
        self._read = {value: frozenset([value]) for value in model.graph.inputs}
        for node in (each for each in model.graph if each.op_type != "Shape"):
            self._read |= dict.fromkeys(node.outputs, self._read_by(node))
        return super().call(model)

    def _read_by(self, node: ir.Node) -> frozenset[ir.Value]:
        return frozenset().union(*(self._read.get(value, ()) for value in inputs_of(node)))

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if operator_of(node) != "ms.MultiHeadAttention" or len(node.inputs) != 3:
            return False
        read = self._read[node.outputs[0]]
        if any(value.name == self.prompt for value in read):
            return False
        verdicts = [_has_equal_halves(emit, value) for value in emit.graph.inputs if value in read]
        rows = _rows(emit, inputs_of(node)[0])
        repeats = emit.op("Sub", rows, _half(emit, rows))
        distinct = emit.op(
            "Sub", rows, reduce(lambda count, each: emit.op("Mul", count, each), verdicts, repeats)
        )
        parts = []
        for value in inputs_of(node):
            parts.append(emit.op("Slice", value, emit.ints(0), distinct, emit.ints(0)))
            parts[-1].shape = ir.Shape(["distinct_rows", *(value.shape or ())[1:]])
        attended = emit.op("ms.MultiHeadAttention", *parts, **attributes_of(node))
        replace(node, [_repeated(emit, attended, distinct, rows)])
        return True
