"""Merges the many small projections of one input into a few large ones.

Every block projects the time embedding, and every cross-attention the prompt. On a GPU each of those costs
a kernel launch or two for almost no arithmetic.
"""

import math
from collections import defaultdict

import onnx_ir as ir

from publisher.graph.emitter import Emitter, dtype_of, replace, sizes_of, weight_of
from publisher.graph.passes.linear_layers import bias_after
from publisher.template import Weight

# Three are one attention's query, key and value, whose results are too large to be worth a Split.
FEWEST = 4
# CUDA splits into at most this many equal parts without a copy from the host.
MOST = 32
# Bounds the memory that writing one merged matrix takes.
MOST_ELEMENTS = 48 * 2**20


def _stack(nodes: list[ir.Node]) -> Weight:
    return Weight.concat([weight for node in nodes if (weight := weight_of(node.inputs[1]))], axis=-1)


def _merge(emit: Emitter, source: ir.Value, products: list[ir.Node]) -> None:
    additions = [addition for product in products if (addition := bias_after(product))]
    matrix, dtype = _stack(products), dtype_of(source)
    with emit.before(products[0]):
        merged = emit.op(
            "MatMul", source, emit.weight(matrix, dtype), shape=(*sizes_of(source)[:-1], matrix.shape[1])
        )
        if additions:
            merged = emit.elementwise("Add", merged, emit.weight(_stack(additions), dtype))
        for node, part in zip(additions or products, emit.split(merged, len(products)), strict=True):
            replace(node, [part])


class ProjectionMergingPass(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        groups: dict[tuple[ir.Value, tuple[int, ...], bool], list[ir.Node]] = defaultdict(list)
        for node in model.graph:
            matrix = weight_of(node.inputs[1]) if node.op_type == "MatMul" else None
            if matrix and len(matrix.shape) == 2 and node.inputs[0] is not None:
                groups[node.inputs[0], matrix.shape, bool(bias_after(node))].append(node)
        emit, modified = Emitter(model.graph), False
        for (source, shape, _), products in groups.items():
            most = min(MOST, MOST_ELEMENTS // math.prod(shape))
            if min(len(products), most) >= FEWEST:
                merges = math.ceil(len(products) / most)
                each = math.ceil(len(products) / merges)
                for start in range(0, len(products), each):
                    _merge(emit, source, products[start : start + each])
                modified = True
        return ir.passes.PassResult(model, modified)
