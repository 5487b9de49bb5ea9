"""Joins neighbouring nodes that the tracer emitted into the target's fused operators."""

from collections.abc import Collection

import onnx_ir as ir

from publisher.graph.emitter import Emitter, dtype_of, operator_of, replace, sizes_of, weight_of
from publisher.targets.target import Target
from publisher.template import Weight


def _data_uses(value: ir.Value) -> int:
    return sum(use.node.op_type != "Shape" for use in value.uses()) + value.is_graph_output()


def _attributes(node: ir.Node) -> dict[str, object]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def fuse_silu_into_group_norm(graph: ir.Graph) -> None:
    for node in graph:
        if operator_of(node) != "ms.QuickGelu" or node.attributes["alpha"].value != 1:
            continue
        (normalized,) = node.inputs
        assert normalized is not None
        norm = normalized.producer()
        if norm and operator_of(norm) == "ms.GroupNorm" and _data_uses(normalized) == 1:
            norm.attributes["activation"] = ir.AttrInt64("activation", 1)
            replace(node, [normalized])


def _take_bias(value: ir.Value) -> Weight | None:
    """Remove the bias that was last added to a value with no other use, and return it."""
    node = value.producer()
    if node is None or _data_uses(value) != 1:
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
    elif operator == "Add":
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


def fuse_residual_sums(graph: ir.Graph, target: Target, fused: Collection[str]) -> None:
    """Fold each sum of two activations, with the biases before it, into the norm after it or into BiasAdd."""
    emit = Emitter(graph)
    for node in graph:
        if node.op_type != "Add" or any(term is None or term.is_initializer() for term in node.inputs):
            continue
        (total,) = node.outputs
        first, second = node.inputs
        assert first is not None and second is not None
        if total.shape is None or first.shape != total.shape:
            continue
        sizes, alike = sizes_of(total), second.shape == total.shape
        norms = {operator_of(user): user for user in total.consumers()}
        with emit.before(node):
            if "SkipGroupNorm" in fused and (norm := norms.get("ms.GroupNorm")):
                bias = _take_biases(emit, node)
                inputs = [node.inputs[0], *norm.inputs[1:], node.inputs[1], *([bias] if bias else [])]
                outputs = emit.node(
                    "ms.SkipGroupNorm", inputs, min(_data_uses(total), 2), **_attributes(norm)
                )
            elif (
                "SkipLayerNormalization" in fused
                and alike
                and len(sizes) == 3
                and (norm := norms.get("LayerNormalization"))
            ):
                bias = _take_biases(emit, node)
                inputs = [*node.inputs, *norm.inputs[1:], *([bias] if bias else [])]
                count = 4 if _data_uses(total) > 1 else 1
                outputs = emit.node(
                    "ms.SkipLayerNormalization", inputs, count, epsilon=norm.attributes["epsilon"].value
                )
                for statistic in outputs[1:3]:
                    statistic.name, statistic.type = "", None
            else:
                takes = "BiasAdd" in fused and target.takes_width("BiasAdd", sizes[-1])
                if takes and alike and len(sizes) == 3 and (bias := _take_biases(emit, node)):
                    replace(node, [emit.op("ms.BiasAdd", node.inputs[0], bias, node.inputs[1])])
                continue
            replace(norm, outputs[:1])
            # Where the sum itself is not kept, only Shape nodes still read it.
            if len(outputs) == 1:
                total.replace_all_uses_with(outputs[0])
            replace(node, outputs[1:][-1:])
