"""What the passes have in common."""

from abc import abstractmethod
from typing import Any

import onnx_ir as ir

from publisher.graph.emitter import Emitter


class NodePass(ir.passes.InPlacePass):
    """A pass that looks at each node in turn. What it emits is inserted before that node."""

    @abstractmethod
    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        """Change the graph around the node, and say whether there was anything to change."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        emit, modified = Emitter(model.graph), False
        for node in model.graph:
            with emit.before(node):
                modified |= self.rewrite(emit, node)
        return ir.passes.PassResult(model, modified)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def data_uses(value: ir.Value) -> int:
    """How often the value's numbers are read, and not just its shape."""
    return sum(use.node.op_type != "Shape" for use in value.uses()) + value.is_graph_output()
