"""From a graph's specification to its template."""

from collections import Counter

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from publisher.architectures import full_config, skeleton, stored_parameters
from publisher.graph.attention import ATTENTION_LAYERS
from publisher.graph.components import COMPONENTS
from publisher.graph.emitter import MICROSOFT, port_of, scope_of, unrounded_constants, weight_of
from publisher.graph.expansions import expand, features_of
from publisher.graph.fusions import fuse_residual_sums, fuse_silu_into_group_norm
from publisher.graph.layers import LAYERS
from publisher.graph.projections import merge_projections
from publisher.graph.quantization import quantize
from publisher.graph.tracer import Tracer
from publisher.graph.upsampling import UPSAMPLING_LAYERS
from publisher.template import GraphSpec, Template


def _optimize(tracer: Tracer) -> None:
    graph = tracer.graph
    fuse_silu_into_group_norm(graph)
    fuse_residual_sums(graph, tracer.target, tracer.fused)
    # Without fused operators the gain is small, and the weights file can be that of the standard targets.
    if tracer.target.merges_projections and tracer.fused:
        merge_projections(graph)
    quantize(graph, tracer.spec.quantized)
    expand(graph, keep={*tracer.fused, *(["LayerNormalization"] if tracer.opset >= 17 else [])})


def _forget_image_shapes(graph: ir.Graph) -> None:
    for node in graph:
        for value in node.outputs:
            if len(value.shape or ()) == 4 and not value.is_graph_output():
                value.shape = None


def _name_nodes(graph: ir.Graph) -> None:
    """Profiles and error messages then point to the module."""
    seen: Counter[str] = Counter()
    for index, node in enumerate(graph):
        name = f"{scope_of(node)}/{node.op_type}"
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
        for position, output in enumerate(node.outputs):
            if output.name is None or output.name.startswith("val_"):
                output.name = f"v{index}_{position}"


def export(spec: GraphSpec) -> Template:
    module = skeleton(spec.class_name, spec.config)
    tracer = Tracer(spec, module, LAYERS | ATTENTION_LAYERS | UPSAMPLING_LAYERS)
    COMPONENTS[spec.component](tracer, module)

    graph = tracer.graph
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", spec.opset)])
    model = ir.Model(graph, ir_version=ir_version, producer_name="publisher")
    # Before, so that dead nodes do not count as uses; after, for what the fusions left behind.
    RemoveUnusedNodesPass()(model)
    _optimize(tracer)
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)
    if not tracer.target.declares_image_shapes:
        _forget_image_shapes(graph)
    _name_nodes(graph)
    fused = [node for node in graph if node.domain == MICROSOFT]
    return Template(
        model=ir.to_proto(model).SerializeToString(deterministic=True),
        weights={name: weight for name, value in graph.initializers.items() if (weight := weight_of(value))},
        config=full_config(module),
        inputs=tuple(map(port_of, graph.inputs)),
        outputs=tuple(map(port_of, graph.outputs)),
        fused=dict(sorted(Counter(node.op_type for node in fused).items())),
        minimum_onnxruntime=tracer.target.minimum_onnxruntime(
            spec.opset, set().union(*map(features_of, fused))
        ),
        parameters=tuple(stored_parameters(module)),
        unrounded_constants=unrounded_constants(graph),
        safeguards=tuple(sorted(tracer.safeguards)),
    )
