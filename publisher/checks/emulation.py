"""Makes a graph for any target run on the CPU provider and show what fp16 or bf16 would do to it.

That provider computes fp16 operators in fp32, and so hides overflow. Here each result is rounded
as a GPU would store it, and its range becomes an output.
"""

import numpy as np
import onnx_ir as ir

from publisher.checks.headroom import FP16_MAX
from publisher.graph.emitter import FP16, FP32, INT64, NARROW_FLOATS, Emitter, dtype_of, scope_of

# These make no new values.
_MOVING = {"Concat", "Expand", "Gather", "GatherND", "Identity", "Pad", "Reshape", "Resize", "Slice", "Split"}
_MOVING |= {"Squeeze", "Transpose", "Unsqueeze", "Where"}
_BOUNDED = {"Cos", "Erf", "Sigmoid", "Sin", "Tanh"}


def _only_masks_scores(node: ir.Node) -> bool:
    """A mask is meant to be hugely negative; the scores under it have been measured already."""
    return node.op_type == "Trilu" or (
        node.op_type == "Add" and any(user.op_type == "Softmax" for user in node.outputs[0].consumers())
    )


def _widen_inputs(emit: Emitter, node: ir.Node) -> None:
    """Just before each use, so that only one layer's weights are in fp32 at a time."""
    for position, value in enumerate(node.inputs):
        if value is not None and value.dtype in NARROW_FLOATS:
            node.replace_input_with(position, emit.op("Cast", value, to=int(FP32), dtype=FP32))


def _rounded(emit: Emitter, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    if dtype == FP16:
        # Clipped, so that one overflow does not turn all that follows into NaN and hide the next.
        value = emit.op("Clip", value, emit.scalar(-FP16_MAX, value), emit.scalar(FP16_MAX, value))
    return emit.op("Cast", emit.op("Cast", value, to=int(dtype), dtype=dtype), to=int(FP32), dtype=FP32)


def _is_matrix_product(node: ir.Node) -> bool:
    return node.op_type == "MatMul" or tuple(node.attributes.get_ints("kernel_shape", ())) == (1, 1)


def _with_error_of_sum(emit: Emitter, node: ir.Node) -> ir.Value:
    """A product's result, as far off as if each of its partial sums had been rounded to fp16.

    Rounding them all would take hundreds of times as long as the product. Their errors are independent, and
    their squares average half of the last one's. So n of them are the last one's times the root of n / 2.
    """
    exact, axis = node.outputs[0], 1 if node.op_type == "Conv" else -1
    sizes = emit.op("Shape", node.inputs[0], dtype=INT64)
    terms = emit.cast(emit.op("Gather", sizes, emit.constant(np.array(axis, np.int64))), FP32)
    growth = emit.op("Sqrt", emit.op("Mul", terms, emit.scalar(0.5, terms)))
    return emit.op("Add", exact, emit.op("Mul", emit.op("Sub", _rounded(emit, exact, FP16), exact), growth))


def emulate_fp16(graph: ir.Graph, *, measuring: bool, fp16_sums: bool = False) -> dict[str, str]:
    """Rewrite a graph of standard operators whose values all have types.

    If `measuring`, each fp16 result's peak becomes an output. Returns their names, with the module of each.
    With `fp16_sums`, matrix products and 1x1 convolutions add up in fp16.
    """
    emit = Emitter(graph)
    modules: dict[str, str] = {}
    for node in list(graph):
        with emit.before(node):
            _widen_inputs(emit, node)
        halves = {output: dtype_of(output) for output in node.outputs if output.dtype in NARROW_FLOATS}
        for output in halves:
            output.dtype = FP32
        if halves and node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(FP32))
        if not halves or node.op_type in _MOVING or _only_masks_scores(node):
            continue
        for output, dtype in halves.items():
            users = list(output.uses())
            with emit.after(node):
                if measuring and dtype == FP16 and node.op_type not in _BOUNDED:
                    highest, lowest = (emit.op(end, output, keepdims=0) for end in ("ReduceMax", "ReduceMin"))
                    peak = emit.op("Max", highest, emit.op("Neg", lowest))
                    peak.name = f"peak_activation.{len(modules)}"
                    graph.outputs.append(peak)
                    modules[peak.name] = scope_of(node)
                is_sum = fp16_sums and dtype == FP16 and _is_matrix_product(node)
                rounded = _rounded(emit, _with_error_of_sum(emit, node) if is_sum else output, dtype)
            for user, position in users:
                user.replace_input_with(position, rounded)
    return modules
