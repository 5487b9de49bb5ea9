"""Folds each sum of two activations, with the biases before it, into the norm after it or into BiasAdd."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from publisher.graph.emitter import Emitter, dtype_of, operator_of, replace, sizes_of, weight_of
from publisher.graph.passes.rewriting import NodePass, attributes_of, data_uses, inputs_of
from publisher.targets.target import Target
from publisher.template import Weight


def _take_bias(value: ir.Value) -> Weight | None:
    """Remove the bias that was last added to a value with no other use, and return it."""
    node = value.producer()
    if node is None or data_uses(value) != 1:
        return None
    operator, source = operator_of(node), node.inputs[0]
    assert source is not None
    bias = weight_of(node.inputs[-1])
    if operator == "Reshape" and sizes_of(source)[-1] == sizes_of(value)[-1]:
        return _take_bias(source)
    if bias is None or len(bias.shape) != 1:
        return None
    if operator == "ms.NhwcConv":
        node.resize_inputs(2)
    elif operator == "Add" and bias.shape == sizes_of(value)[-1:]:
        replace(node, [source])
    else:
        return None
    return bias


def _take_biases(emit: Emitter, addition: ir.Node) -> ir.Value | None:
    """The biases of both terms as one. A broadcast term keeps its own, which is cheaper to add there."""
    (total,) = addition.outputs
    terms = [term for term in addition.inputs if term is not None and term.shape == total.shape]
    biases = [bias for term in terms if (bias := _take_bias(term))]
    if not biases:
        return None
    return emit.weight(biases[0] if len(biases) == 1 else biases[0].plus(biases[1]), dtype_of(total))


def _skip_group_norm(emit: Emitter, addition: ir.Node, norm: ir.Node) -> Sequence[ir.Value]:
    bias = _take_biases(emit, addition)
    inputs = [addition.inputs[0], *norm.inputs[1:], addition.inputs[1], *([bias] if bias else [])]
    return emit.node(
        "ms.SkipGroupNorm", inputs, min(data_uses(addition.outputs[0]), 2), **attributes_of(norm)
    )


def _skip_layer_norm(emit: Emitter, addition: ir.Node, norm: ir.Node) -> Sequence[ir.Value]:
    bias = _take_biases(emit, addition)
    inputs = [*addition.inputs, *norm.inputs[1:], *([bias] if bias else [])]
    count = 4 if data_uses(addition.outputs[0]) > 1 else 1
    outputs = emit.node("ms.SkipLayerNormalization", inputs, count, epsilon=norm.attributes["epsilon"].value)
    for statistic in outputs[1:3]:
        statistic.name, statistic.type = "", None
    return outputs


def _norm_after(total: ir.Value, operator: str) -> ir.Node | None:
    """The norm of the sum, if its weights are stored. Computed ones might come later in the graph."""
    norms = (user for user in total.consumers() if operator_of(user) == operator and user.inputs[0] is total)
    return next((norm for norm in norms if all(each.is_initializer() for each in inputs_of(norm)[1:])), None)


class ResidualSumFusionPass(NodePass):
    """`fused` are the operators that the target has at this opset."""

    def __init__(self, target: Target, fused: Collection[str]) -> None:
        self.target, self.fused = target, fused

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if node.op_type != "Add" or any(term.is_initializer() for term in inputs_of(node)):
            return False
        (total,), (first, second) = node.outputs, inputs_of(node)
        if total.shape is None or second.shape is None or first.shape != total.shape:
            return False
        sizes, alike = sizes_of(total), second.shape == total.shape
        are_sequences = alike and len(sizes) == 3
        # SkipGroupNorm also takes a second term that has one pixel.
        are_images = alike or sizes_of(second) == (*sizes[:1], 1, 1, *sizes[-1:])
        if "SkipGroupNorm" in self.fused and are_images and (norm := _norm_after(total, "ms.GroupNorm")):
            outputs = _skip_group_norm(emit, node, norm)
        elif (
            "SkipLayerNormalization" in self.fused
            and are_sequences
            and (norm := _norm_after(total, "LayerNormalization"))
        ):
            outputs = _skip_layer_norm(emit, node, norm)
        else:
            takes = (
                "BiasAdd" in self.fused and are_sequences and self.target.takes_width("BiasAdd", sizes[-1])
            )
            bias = _take_biases(emit, node) if takes else None
            if bias is not None:
                replace(node, [emit.op("ms.BiasAdd", node.inputs[0], bias, node.inputs[1])])
            return bias is not None
        replace(norm, outputs[:1])
        # Where the sum itself is not kept, only Shape nodes still read it.
        if len(outputs) == 1:
            total.replace_all_uses_with(outputs[0])
        replace(node, outputs[1:][-1:])
        return True
