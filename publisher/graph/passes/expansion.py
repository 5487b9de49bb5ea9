"""Replaces the fused operators that a target or an opset lacks with their definitions."""

from collections.abc import Collection

import onnx_ir as ir

from publisher.graph.emitter import Emitter, operator_of, replace
from publisher.graph.expansions import DEFINITIONS, features_of
from publisher.graph.passes.rewriting import NodePass, attributes_of


def expand_node(emit: Emitter, node: ir.Node) -> None:
    replace(node, DEFINITIONS[operator_of(node) or ""](emit, *node.inputs, **attributes_of(node)))


class ExpansionPass(NodePass):
    """Expands every node that has a definition, unless all its features are in `keep`."""

    def __init__(self, keep: Collection[str] = ()) -> None:
        self.keep = keep

    def _is_expanded(self, node: ir.Node) -> bool:
        return operator_of(node) in DEFINITIONS and not features_of(node).issubset(self.keep)

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if not self._is_expanded(node):
            return False
        expand_node(emit, node)
        return True

    def ensures(self, model: ir.Model) -> None:
        if left := next(filter(self._is_expanded, model.graph), None):
            raise ir.passes.PostconditionError(f"The definition of a fused operator left {left.name}.")
