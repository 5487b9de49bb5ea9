"""Turns the chosen convolutions and matrix products into their int8 operators."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import FP32, Emitter, bias_after, replace, scope_of, weight_of
from publisher.template import ActivationGrids, Weight

INT8, UINT8 = ir.DataType.INT8, ir.DataType.UINT8


def _grid(emit: Emitter, grid: tuple[float, int]) -> tuple[ir.Value, ir.Value]:
    return emit.constant(np.array(grid[0], np.float32)), emit.constant(np.array(grid[1], np.uint8))


def _convolution(emit: Emitter, node: ir.Node, kernel: Weight, grids: ActivationGrids) -> None:
    steps = kernel.transpose(0, 2, 3, 1).reshape(kernel.shape[0], -1).int8_steps()
    before, after = _grid(emit, grids.input), _grid(emit, grids.output)
    biases = [bias for value in node.inputs[2:] if (bias := weight_of(value))]
    result = emit.op(
        "QLinearConv",
        emit.op("QuantizeLinear", node.inputs[0], *before, dtype=UINT8),
        *before,
        emit.weight(kernel.in_steps(steps), INT8),
        emit.weight(steps, FP32),
        emit.constant(np.array(0, np.int8)),
        *after,
        *(emit.weight(bias.in_steps(steps.scale(grids.input[0])), ir.DataType.INT32) for bias in biases),
        **{name: attribute.value for name, attribute in node.attributes.items()},
    )
    replace(node, [emit.op("DequantizeLinear", result, *after, dtype=FP32)])


def _product(emit: Emitter, node: ir.Node, transposed: Weight) -> None:
    """Its input's range is taken at run time, which costs little and suits any prompt."""
    (matrix,) = transposed.operands
    steps = matrix.int8_steps()
    inputs = [
        node.inputs[0],
        emit.weight(matrix.in_steps(steps).transpose(1, 0), INT8),
        emit.weight(steps, FP32),
    ]
    addition = bias_after(node)
    bias = [None, addition.inputs[1]] if addition else []
    replace(addition or node, [emit.op("ms.DynamicQuantizeMatMul", *inputs, *bias)])


def quantize(graph: ir.Graph, layers: Mapping[str, ActivationGrids]) -> None:
    emit = Emitter(graph)
    for node in list(graph):
        grids = layers.get(scope_of(node))
        if grids and node.op_type in ("Conv", "MatMul") and (weight := weight_of(node.inputs[1])):
            with emit.before(node):
                if node.op_type == "Conv":
                    _convolution(emit, node, weight, grids)
                else:
                    _product(emit, node, weight)
