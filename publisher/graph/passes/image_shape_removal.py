"""Removes the declared shapes of the images inside a graph."""

import onnx_ir as ir

from publisher.graph.emitter import Emitter, operator_of
from publisher.graph.expansions import DEFINITIONS
from publisher.graph.passes.rewriting import NodePass


def _needs_shape(value: ir.Value) -> bool:
    """The definition of a fused operator reads its inputs' shapes."""
    return value.is_graph_output() or any(operator_of(user) in DEFINITIONS for user in value.consumers())


class ImageShapeRemovalPass(NodePass):
    """onnxruntime gives values of one declared shape one buffer, held from the first to the last."""

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        images = [value for value in node.outputs if len(value.shape or ()) == 4 and not _needs_shape(value)]
        for value in images:
            value.shape = None
        return bool(images)
