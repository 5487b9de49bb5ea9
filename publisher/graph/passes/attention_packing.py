"""Computes an attention's keys and values, and its queries if it can, in one product."""

from collections.abc import Sequence
from dataclasses import replace as changed

import onnx_ir as ir

from publisher.graph.emitter import FP16, Emitter, operator_of, sizes_of
from publisher.graph.passes.linear_layers import Linear, linear_before
from publisher.graph.passes.rewriting import NodePass
from publisher.template import Weight

# Packed inputs reach only the fp16 kernels, which take head sizes in multiples of 8 up to this.
LARGEST_PACKED_HEAD = 256


def _packed(emit: Emitter, layers: Sequence[Linear], heads: int) -> ir.Value:
    """The layers' results as [batch, length, heads, layer, head size]."""
    first = layers[0]
    width = first.matrix.shape[1]
    matrices = [layer.matrix.reshape(heads, 1, -1, width) for layer in layers]
    together = changed(first, matrix=Weight.concat(matrices, axis=1).reshape(-1, width), scope=emit.scope)
    shape = (*sizes_of(first.source)[:2], heads, len(layers), matrices[0].shape[2])
    return emit.reshape(together.emit(emit), shape)


class AttentionPackingPass(NodePass):
    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if operator_of(node) != "ms.MultiHeadAttention" or node.outputs[0].dtype != FP16:
            return False
        if len(node.inputs) != 3 or "unidirectional" in node.attributes:
            return False
        query, key, value = (
            layer if (layer := linear_before(each)) and not layer.bias else None for each in node.inputs
        )
        if not key or not value or key.source is not value.source:
            return False
        heads = node.attributes["num_heads"].as_int()
        head = key.matrix.shape[0] // heads
        if head % 8 or head > LARGEST_PACKED_HEAD:
            return False
        layers = [query, key, value] if query and query.source is key.source else [key, value]
        position = 3 - len(layers)
        node.resize_inputs(position + 1)
        node.replace_input_with(position, _packed(emit, layers, heads))
        return True
