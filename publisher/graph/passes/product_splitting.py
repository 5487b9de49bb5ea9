"""Gives each part of a linear layer's result a product of its own, where only the parts are used."""

from dataclasses import replace as changed
from itertools import accumulate

import onnx_ir as ir

from publisher.graph.emitter import Emitter, replace, sizes_of
from publisher.graph.passes.linear_layers import linear_giving
from publisher.graph.passes.rewriting import NodePass, inputs_of


def _column_ranges(node: ir.Node) -> list[tuple[int, int]]:
    """For each output of a node that cuts a sequence along its last axis, the columns that it has."""
    given = [value.const_value for value in inputs_of(node)[1:]]
    if node.op_type not in ("Split", "Slice") or None in given:
        return []
    numbers = [each.numpy().tolist() for each in given if each is not None]
    if node.op_type == "Slice":
        (start,), (stop,), (axis,) = numbers
        return [(start, stop)] if axis == 2 else []
    stops = list(accumulate(numbers[0]))
    return list(zip([0, *stops], stops, strict=False)) if node.attributes.get_int("axis") == 2 else []


class ProductSplittingPass(NodePass):
    """This spares copying the parts. The result of a product for one token is too small to be worth it."""

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        (whole, *_), ranges = inputs_of(node), _column_ranges(node)
        if not ranges or len(sizes_of(whole)) != 3 or sizes_of(whole)[1] == 1 or whole.is_graph_output():
            return False
        layer = linear_giving(whole)
        if layer is None or not all(map(_column_ranges, whole.consumers())):
            return False
        parts = [
            changed(layer, matrix=layer.matrix.rows(*each), bias=layer.bias and layer.bias.rows(*each))
            for each in ranges
        ]
        replace(node, [part.emit(emit) for part in parts])
        return True
