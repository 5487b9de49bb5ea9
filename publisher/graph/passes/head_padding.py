"""Keeps attention away from the head sizes that a target's fp16 kernel gets wrong."""

from collections.abc import Collection
from dataclasses import replace as changed

import onnx_ir as ir

from publisher.graph.emitter import FP16, Emitter, operator_of, replace, sizes_of, weight_of
from publisher.graph.passes.expansion import expand_node
from publisher.graph.passes.linear_layers import linear_before
from publisher.graph.passes.rewriting import NodePass, attributes_of, inputs_of
from publisher.template import Weight


def _padded(weight: Weight, heads: int, size: int) -> Weight:
    rest = weight.shape[1:]
    return weight.reshape(heads, -1, *rest).pad(1, size).reshape(-1, *rest)


class HeadPaddingPass(NodePass):
    """Adds zeros at the end of each head in the weights around it, which changes no score and no result.

    Attention that does not stand between linear layers is replaced by its definition.
    """

    def __init__(self, faulty_heads: Collection[int]) -> None:
        self.faulty_heads = faulty_heads

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if operator_of(node) != "ms.MultiHeadAttention" or node.outputs[0].dtype != FP16:
            return False
        attributes, (*leading, width) = attributes_of(node), sizes_of(node.outputs[0])
        assert isinstance(width, int)
        heads = attributes["num_heads"]
        head = size = width // heads
        if head not in self.faulty_heads:
            return False
        layers = [layer for value in inputs_of(node)[:3] if (layer := linear_before(value))]
        users = node.outputs[0].consumers()
        after = weight_of(users[0].inputs[1]) if len(users) == 1 and users[0].op_type == "MatMul" else None
        if len(layers) < 3 or after is None or node.outputs[0].is_graph_output():
            expand_node(emit, node)
            return True

        # Tensor cores work in whole tiles, so a round size costs no more than the nearest sound one.
        while size in self.faulty_heads or size % 64:
            size += 1
        inputs = [
            changed(
                layer,
                matrix=_padded(layer.matrix, heads, size),
                bias=layer.bias and _padded(layer.bias, heads, size),
            ).emit(emit)
            for layer in layers
        ]
        attended = emit.op(
            "ms.MultiHeadAttention", *inputs, *node.inputs[3:], **{"scale": head**-0.5} | attributes
        )
        replace(node, [attended])
        emit.set_shape(attended, (*leading, heads * size))
        rows = after.shape[1]
        matrix = after.transpose(1, 0).reshape(rows, heads, -1).pad(2, size).reshape(rows, -1)
        users[0].replace_input_with(1, emit.weight(matrix.transpose(1, 0), FP16))
        return True
