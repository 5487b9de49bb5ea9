"""The passes that a traced graph goes through, in their order."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from publisher.graph.passes.attention_packing import AttentionPackingPass
from publisher.graph.passes.expansion import ExpansionPass
from publisher.graph.passes.gated_gelu_fusion import GatedGeluFusionPass
from publisher.graph.passes.guidance_sharing import GuidanceSharingPass
from publisher.graph.passes.head_padding import HeadPaddingPass
from publisher.graph.passes.image_shape_removal import ImageShapeRemovalPass
from publisher.graph.passes.int8_conversion import Int8ConversionPass
from publisher.graph.passes.node_naming import NodeNamingPass
from publisher.graph.passes.product_splitting import ProductSplittingPass
from publisher.graph.passes.projection_merging import ProjectionMergingPass
from publisher.graph.passes.quick_gelu_fusion import QuickGeluFusionPass
from publisher.graph.passes.residual_sum_fusion import ResidualSumFusionPass
from publisher.graph.passes.silu_fusion import SiluFusionPass
from publisher.graph.passes.upsampling_reordering import UpsamplingReorderingPass
from publisher.graph.passes.weight_sorting import WeightSortingPass
from publisher.graph.tracing.tracer import Tracer

# The first opset that has LayerNormalization.
_LAYER_NORM_OPSET = 17


def passes_for(tracer: Tracer, tensors: list[str]) -> Iterator[ir.passes.PassBase]:
    """`tensors` names the network's parameters, in order.

    Most passes match only values that have one use, so dead nodes are removed before each group.
    """
    target, fused = tracer.target, tracer.fused

    # First those that look for linear layers as they were traced.
    yield RemoveUnusedNodesPass()
    yield QuickGeluFusionPass()
    yield GatedGeluFusionPass(
        lambda width: "BiasSplitGelu" in fused and target.takes_width("BiasSplitGelu", width)
    )
    yield RemoveUnusedNodesPass()
    yield ProductSplittingPass()
    if target.faulty_heads:
        yield HeadPaddingPass(target.faulty_heads)
    if "PackedAttention" in fused:
        yield AttentionPackingPass()
    if target.enlarges_last and tracer.upsampling_groups:
        yield UpsamplingReorderingPass(tracer.upsampling_groups)
    # A fixed batch is chosen for a graph that has no arithmetic on shapes.
    if target.shares_guided_attention and tracer.guided_input and not tracer.spec.batch:
        yield GuidanceSharingPass(tracer.guided_input)

    # Then those that take the layers' biases, merge the layers or round them.
    yield RemoveUnusedNodesPass()
    yield SiluFusionPass()
    yield ResidualSumFusionPass(target, fused)
    # Without fused operators the gain is small, and the weights file can be that of the standard targets.
    if target.merges_projections and fused:
        yield ProjectionMergingPass()
    if tracer.spec.quantized:
        yield Int8ConversionPass(tracer.spec.quantized, as_operators=target.has_int8_operators)

    # Last, the graph is made fit for its target.
    yield ExpansionPass({*fused, *(["LayerNormalization"] if tracer.opset >= _LAYER_NORM_OPSET else [])})
    yield RemoveUnusedNodesPass()
    yield RemoveUnusedOpsetsPass()
    if not target.declares_image_shapes:
        yield ImageShapeRemovalPass()
    yield WeightSortingPass(tensors)
    yield NodeNamingPass()
