"""Joins `x * sigmoid(alpha * x)` into one QuickGelu."""

import onnx_ir as ir

from publisher.graph.emitter import Emitter, number_of, operator_of, replace
from publisher.graph.passes.rewriting import NodePass


class QuickGeluFusionPass(NodePass):
    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if node.op_type != "Mul":
            return False
        x, gate = node.inputs
        sigmoid = gate.producer() if gate else None
        scaled = sigmoid.inputs[0] if sigmoid and operator_of(sigmoid) == "Sigmoid" else None
        scaling = scaled.producer() if scaled else None
        if not scaling or scaling.op_type != "Mul" or scaling.inputs[0] is not x:
            return False
        alpha = number_of(scaling.inputs[1])
        if alpha is not None:
            replace(node, [emit.op("ms.QuickGelu", x, alpha=alpha)])
        return alpha is not None
