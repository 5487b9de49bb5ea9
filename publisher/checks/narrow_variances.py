"""Shows the checks a number that some kernels keep in fp16, where our definitions of the norms have fp32."""

from collections.abc import Collection

import onnx_ir as ir

from publisher.graph.emitter import FP16, FP32, Emitter, sizes_of
from publisher.graph.passes.rewriting import NodePass, inputs_of


class NarrowVariancePass(NodePass):
    """Beside each of these fp16 norms, makes the mean of squares of what it normalizes, in fp16.

    That passes the end of fp16 when the numbers are about 256. It is measured like any activation.
    """

    def __init__(self, norms: Collection[str]) -> None:
        self.norms = norms

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        if node.op_type not in self.norms or node.outputs[0].dtype != FP16:
            return False
        x, *others = inputs_of(node)
        total = emit.cast(x, FP32)
        # After its input, it takes the term to skip, a scale, an offset, and perhaps a further term.
        for term in others[::3] if node.op_type == "SkipLayerNormalization" else ():
            total = emit.elementwise("Add", total, emit.cast(term, FP32))
        squares, axes = emit.elementwise("Mul", total, total), [-1]
        if groups := node.attributes.get_int("groups"):
            batch, height, width, channels = sizes_of(x)
            assert isinstance(channels, int)
            squares, axes = emit.reshape(squares, (batch, height * width, groups, channels // groups)), [1, 3]
        emit.cast(emit.reduce("ReduceMean", squares, *axes), FP16)
        return True
