"""Makes the chosen convolutions and matrix products compute in int8."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import FP32, Emitter, replace, scope_of, weight_of
from publisher.graph.passes.linear_layers import bias_after
from publisher.graph.passes.rewriting import NodePass, attributes_of
from publisher.template import ActivationGrids, Weight

INT8, UINT8 = ir.DataType.INT8, ir.DataType.UINT8


def _grid(emit: Emitter, grid: tuple[float, int]) -> tuple[ir.Value, ir.Value]:
    return emit.constant(np.array(grid[0], np.float32)), emit.constant(np.array(grid[1], np.uint8))


def _kernel_steps(kernel: Weight) -> Weight:
    return kernel.transpose(0, 2, 3, 1).reshape(kernel.shape[0], -1).int8_steps()


def _matrix_codes(transposed: Weight) -> tuple[Weight, Weight]:
    """The matrix in whole steps, and the step of each of its columns."""
    matrix = transposed.transpose(1, 0)
    steps = matrix.int8_steps()
    return matrix.in_steps(steps).transpose(1, 0), steps


def _round_factors(emit: Emitter, node: ir.Node, weight: Weight, grids: ActivationGrids) -> None:
    """The node stays a float operator, and its result is not rounded."""
    if node.op_type == "Conv":
        steps, axis = _kernel_steps(weight), 0
        codes = weight.in_steps(steps)
    else:
        (codes, steps), axis = _matrix_codes(weight), 1
    grid = _grid(emit, grids.input)
    counted = emit.op("QuantizeLinear", node.inputs[0], *grid, dtype=UINT8)
    stored = emit.weight(codes, INT8), emit.weight(steps, FP32)
    node.replace_input_with(0, emit.op("DequantizeLinear", counted, *grid, dtype=FP32))
    node.replace_input_with(1, emit.op("DequantizeLinear", *stored, axis=axis, dtype=FP32))


def _convolution(emit: Emitter, node: ir.Node, kernel: Weight, grids: ActivationGrids) -> None:
    steps = _kernel_steps(kernel)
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
        **attributes_of(node),
    )
    replace(node, [emit.op("DequantizeLinear", result, *after, dtype=FP32)])


def _product(emit: Emitter, node: ir.Node, transposed: Weight) -> None:
    """Its input's range is taken at run time, which costs little and suits any prompt."""
    codes, steps = _matrix_codes(transposed)
    inputs = [node.inputs[0], emit.weight(codes, INT8), emit.weight(steps, FP32)]
    addition = bias_after(node)
    bias = [None, addition.inputs[1]] if addition else []
    replace(addition or node, [emit.op("ms.DynamicQuantizeMatMul", *inputs, *bias)])


class Int8ConversionPass(NodePass):
    """`layers` has the modules to convert, each with the ranges of its activations.

    `as_operators` is the target's `has_int8_operators`.
    """

    def __init__(self, layers: Mapping[str, ActivationGrids], *, as_operators: bool) -> None:
        self.layers, self.as_operators = layers, as_operators

    def requires(self, model: ir.Model) -> None:
        if any(node.op_type == "NhwcConv" for node in model.graph):
            raise ir.passes.PreconditionError("QLinearConv takes its images with the channels first.")

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        grids = self.layers.get(scope_of(node))
        weight = weight_of(node.inputs[1]) if node.op_type in ("Conv", "MatMul") else None
        if not grids or not weight:
            return False
        if not self.as_operators:
            _round_factors(emit, node, weight, grids)
        elif node.op_type == "Conv":
            _convolution(emit, node, weight, grids)
        else:
            _product(emit, node, weight)
        return True
