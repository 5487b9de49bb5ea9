"""What a provider's kernel computes in fp16, where our definition of its operator has fp32."""

import onnx_ir as ir

from publisher.graph.emitter import FP16, FP32, Emitter, operator_of, replace
from publisher.graph.passes.rewriting import NodePass, attributes_of, inputs_of


class NarrowStatisticsPass(NodePass):
    """Spells out CUDA's SkipLayerNormalization, which keeps a row's mean and mean square in fp16.

    The mean square then counts as an activation, whose range the checks measure.
    """

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if operator_of(node) != "ms.SkipLayerNormalization" or node.outputs[0].dtype != FP16:
            return False
        x, skip, gamma, beta, *bias = inputs_of(node)
        epsilon = attributes_of(node)["epsilon"]
        total = emit.elementwise("Add", emit.elementwise("Add", x, *bias) if bias else x, skip)
        wide = emit.cast(total, FP32)
        mean, mean_square = (
            emit.cast(emit.cast(emit.reduce("ReduceMean", each), FP16), FP32)
            for each in (wide, emit.elementwise("Mul", wide, wide))
        )
        variance = emit.op("Sub", mean_square, emit.op("Mul", mean, mean))
        deviation = emit.op("Sqrt", emit.op("Add", variance, emit.scalar(epsilon, wide)))
        normal = emit.cast(emit.elementwise("Div", emit.elementwise("Sub", wide, mean), deviation), FP16)
        replace(
            node, [emit.elementwise("Add", emit.elementwise("Mul", normal, gamma), beta), None, None, total]
        )
        return True
