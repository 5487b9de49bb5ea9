"""From a template of floats to one with weights in blocks. That needs no new trace, and so no torch."""

import re
from collections import Counter
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from publisher.graph.emitter import MICROSOFT, UNROUNDED, weight_of
from publisher.graph.passes.block_conversion import BlockConversionPass, BlockLayer, block_layer
from publisher.graph.passes.node_naming import NodeNamingPass
from publisher.graph.passes.weight_sorting import WeightSortingPass
from publisher.graph.templating import make_template
from publisher.targets.block_forms import BLOCK_FORMS, BlockForm
from publisher.targets.providers import TARGETS
from publisher.targets.target import newest
from publisher.template import GraphSpec, Template


def _model_of(template: Template) -> ir.Model:
    """The graph as the passes left it."""
    model = ir.from_proto(onnx.load_from_string(template.model))
    for key, values in (("weight", template.weights), (UNROUNDED, template.unrounded_constants)):
        for name, value in values.items():
            model.graph.initializers[name].meta[key] = value
    return model


def block_layers(template: Template) -> list[BlockLayer]:
    """The layers that can be stored in blocks, in the order in which they run.

    A tensor that is also used in another way is left out: no one torch module would be that graph's equal.
    """
    graph = _model_of(template).graph
    layers, other_uses = [], Counter[str]()
    for node in graph:
        other_uses.update(load.name for each in map(weight_of, node.inputs) if each for load in each.loads())
        if layer := block_layer(node):
            layers.append(layer)
            other_uses.subtract(layer.tensors)
    return [layer for layer in layers if not any(other_uses[name] for name in layer.tensors)]


def form_of(spec: GraphSpec) -> BlockForm:
    """Larger blocks err more, and are faster only where activations are rounded.

    Those are rounded in the weights' blocks, and a language model has a few huge ones. In blocks of 32,
    trained ones lose about as much by that as by 8-bit weights.
    """
    form = BLOCK_FORMS[spec.target]
    has_large_blocks = spec.rounds_activations and spec.role != "text_encoder"
    return form if has_large_blocks else replace(form, sizes=form.sizes[-1:])


def with_blocks(template: Template, spec: GraphSpec) -> Template:
    """The template with the tensors of `spec.block_bits` in blocks."""
    model, form = _model_of(template), form_of(spec)
    BlockConversionPass(spec.block_bits, form, rounds_activations=spec.rounds_activations)(model)
    RemoveUnusedNodesPass()(model)
    WeightSortingPass(template.parameters)(model)
    for value in (value for node in model.graph for value in node.outputs):
        # Those that have only a number are numbered again, with the new ones.
        value.name = None if re.fullmatch(r"v\d+_\d+", value.name or "") else value.name
    NodeNamingPass()(model)
    if any(node.domain == MICROSOFT for node in model.graph):
        model.opset_imports[MICROSOFT] = 1
    initializers = model.graph.initializers.items()
    converted = make_template(
        model,
        TARGETS[spec.target],
        weights={name: weight for name, value in initializers if (weight := weight_of(value))},
        parameters=template.parameters,
        config=template.config,
        safeguards=template.safeguards,
    )
    versions = [form.bits[bits] for bits in set(spec.block_bits.values()) & form.bits.keys()]
    oldest = newest([template.minimum_onnxruntime, *versions])
    return template.model_copy(
        update={name: getattr(converted, name) for name in ("model", "weights", "fused")}
        | {"minimum_onnxruntime": oldest}
    )
