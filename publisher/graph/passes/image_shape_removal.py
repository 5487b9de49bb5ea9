"""Removes the declared shapes of the images inside a graph."""

import onnx_ir as ir

from publisher.graph.emitter import Emitter
from publisher.graph.passes.rewriting import NodePass


class ImageShapeRemovalPass(NodePass):
    """onnxruntime gives values of one declared shape one buffer, held from the first to the last."""

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        images = [
            value for value in node.outputs if len(value.shape or ()) == 4 and not value.is_graph_output()
        ]
        for value in images:
            value.shape = None
        return bool(images)
