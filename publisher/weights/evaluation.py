"""Computes one initializer from a checkpoint's tensors, with numpy and without torch."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

from publisher.arrays import Array
from publisher.checkpoint import StoredTensor
from publisher.errors import BuildError, SourceError
from publisher.template import Template, Weight
from publisher.weights.int8_grid import in_steps, int8_steps, per_step

_FP16_INFINITY, _FP16_SIGN = 0x7C00, 0x8000
_BLOCK_ROWS = 32


@functools.cache
def _caster(source: np.dtype[Any], result: np.dtype[Any]) -> Any:
    types = [onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in (source, result)]
    model = onnx.parser.parse_model('<ir_version: 7, opset_import: ["": 14]> g (float x) => (float y) {}')
    model.graph.node.append(onnx.helper.make_node("Cast", ["x"], ["y"], to=types[1]))
    for port, element in zip((*model.graph.input, *model.graph.output), types, strict=True):
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, None))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    if {array.dtype.name, dtype.name} != {"float16", "float32"} or not array.ndim:
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(dtype, copy=False)
    # onnxruntime uses the CPU's conversion instructions, and numpy does not.
    array, result = np.ascontiguousarray(array), np.empty(array.shape, dtype)
    session = _caster(array.dtype, dtype)
    binding = session.io_binding()
    binding.bind_cpu_input("x", array)
    binding.bind_output("y", "cpu", 0, dtype.type, result.shape, result.ctypes.data)
    session.run_with_iobinding(binding)
    return result


def _transpose(array: Array, order: tuple[int, ...]) -> Array:
    if order != (1, 0):
        return array.transpose(order)
    # A few rows at a time stay in the CPU's cache, which is three times as fast as one strided copy.
    result = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), _BLOCK_ROWS):
        result[:, start : start + _BLOCK_ROWS] = array[start : start + _BLOCK_ROWS].T
    return result


def _arithmetic(weight: Weight, first: Array, *others: Array) -> Array:
    match weight.op:
        case "scale":
            return first * np.float32(weight.factor)
        case "sum":
            return first + others[0]
        case "int8_steps":
            return int8_steps(first)
        case "per_step":
            return per_step(first, others[0])
    return in_steps(first, others[0])


def _compute(weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]) -> Array:
    """Moves data in the final type, and does arithmetic in fp32."""
    if weight.op == "load":
        return cast(tensors[weight.name].read(), dtype)
    if weight.op in ("scale", "sum", "int8_steps", "in_steps", "per_step"):
        first, *others = (_compute(operand, tensors, np.dtype(np.float32)) for operand in weight.operands)
        return cast(_arithmetic(weight, first, *others), dtype)
    operands = [_compute(operand, tensors, dtype) for operand in weight.operands]
    match weight.op:
        case "rows":
            return operands[0][slice(*weight.indices)]
        case "reshape":
            return operands[0].reshape(weight.shape)
        case "transpose":
            return _transpose(operands[0], weight.indices)
        case "pad":
            sizes = zip(weight.shape, operands[0].shape, strict=True)
            return np.pad(operands[0], [(0, wanted - size) for wanted, size in sizes])
        case "concat":
            return np.concatenate(operands, axis=weight.indices[0])


def _is_finite(array: Array) -> bool:
    if array.dtype != np.float16 or not array.size:
        return bool(np.isfinite(array).all())
    # As integers, the largest positive and the largest negative number; numpy's fp16 test is far slower.
    return bool(
        array.view(np.int16).max() < _FP16_INFINITY
        and array.view(np.uint16).max() < _FP16_SIGN + _FP16_INFINITY
    )


def evaluate(weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]) -> Array:
    """A contiguous array that holds only finite numbers."""
    array = np.ascontiguousarray(_compute(weight, tensors, dtype))
    if _is_finite(array):
        return array
    peaks = {
        load.name: float(np.abs(tensors[load.name].read().astype(np.float64)).max())
        for load in weight.loads()
    }
    for name, peak in peaks.items():
        if not np.isfinite(peak):
            raise SourceError(
                f"The checkpoint's {name} holds NaN or infinity: it is damaged, or a merge went wrong."
            )
    name = max(peaks, key=peaks.__getitem__)
    raise BuildError(
        f"The weight {name} reaches {peaks[name]:,.0f}, which does not fit {dtype.name}. "
        "Name its module in `keep_fp32`, or build this component in fp32."
    )


def require_tensors(template: Template, tensors: Mapping[str, StoredTensor], network: str) -> None:
    """Report all that is missing, misshapen or surplus at once, before any of it is read."""
    wanted = {load.name: load.shape for weight in template.weights.values() for load in weight.loads()}
    problems = [
        f"{name} is missing"
        if name not in tensors
        else f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
        for name, shape in wanted.items()
        if name not in tensors or tuple(tensors[name].shape) != shape
    ]
    # Layers that the config lacks would be dropped in silence, and the reference would drop them too.
    known = set(template.parameters)
    problems += [f"{name[:200]} has no layer" for name in tensors if name not in known]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise SourceError(
            f"The weights of {network} do not match its config.json: {'; '.join(problems[:5])}{more}. "
            "Check that the weights and the config belong to the same model; "
            "a distilled or modified UNet in a single file needs `config:`."
        )
