"""Rewrites a linear layer whose result is split into a signal and a GELU gate."""

from collections.abc import Callable
from dataclasses import replace as changed

import onnx_ir as ir

from publisher.graph.emitter import Emitter, dtype_of, operator_of, replace, sizes_of
from publisher.graph.passes.linear_layers import linear_before
from publisher.graph.passes.rewriting import NodePass, inputs_of


class GatedGeluFusionPass(NodePass):
    """Uses BiasSplitGelu for the widths that `is_fused` accepts, and else one product for each half.

    Two products spare the copy that splitting one's result would take.
    """

    def __init__(self, is_fused: Callable[[int], bool]) -> None:
        self.is_fused = is_fused

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        gelu = inputs_of(node)[1].producer() if node.op_type == "Mul" else None
        if gelu is None or operator_of(gelu) != "ms.Gelu":
            return False
        signal, gate = inputs_of(node)[0], inputs_of(gelu)[0]
        split = signal.producer()
        if split is None or split.op_type != "Split" or tuple(split.outputs) != (signal, gate):
            return False
        layer = linear_before(split.inputs[0])
        if (
            not layer
            or not layer.bias
            or not sizes_of(signal)[-1] == sizes_of(gate)[-1] == layer.bias.shape[0] / 2
        ):
            return False
        (width,) = layer.bias.shape
        if self.is_fused(width) and len(sizes_of(signal)) == 3:
            both = changed(layer, bias=None).emit(emit)
            result = emit.op("ms.BiasSplitGelu", both, emit.weight(layer.bias, dtype_of(both)))
        else:
            signal, gate = (
                changed(layer, matrix=layer.matrix.rows(*half), bias=layer.bias.rows(*half)).emit(emit)
                for half in ((0, width // 2), (width // 2, width))
            )
            result = emit.op("Mul", signal, emit.elementwise("ms.Gelu", gate))
        replace(node, [result])
        return True
