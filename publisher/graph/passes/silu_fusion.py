"""Folds a SiLU into the GroupNorm before it."""

import onnx_ir as ir

from publisher.graph.emitter import Emitter, operator_of, replace
from publisher.graph.passes.rewriting import NodePass, data_uses, inputs_of


class SiluFusionPass(NodePass):
    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if operator_of(node) != "ms.QuickGelu" or node.attributes["alpha"].value != 1:
            return False
        (normalized,) = inputs_of(node)
        norm = normalized.producer()
        if not norm or operator_of(norm) != "ms.GroupNorm" or data_uses(normalized) != 1:
            return False
        if norm.attributes.get_int("activation"):
            return False
        norm.attributes["activation"] = ir.AttrInt64("activation", 1)
        replace(node, [normalized])
        return True
