"""Casts and transposes that are faster than numpy's own."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

from publisher.arrays import Array

FP32, FP16, BF16 = (np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16))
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
    if array.dtype == BF16 and dtype in (FP32, FP16) and array.ndim:
        # These are the upper halves of fp32 numbers.
        wide = array.view(np.uint16).astype(np.uint32)
        wide <<= 16
        array = wide.view(FP32)
    if {array.dtype, dtype} != {FP16, FP32} or not array.ndim:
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


def transposed(matrix: Array) -> Array:
    """A few rows at a time stay in the CPU's cache, which is three times as fast as one strided copy."""
    plain = matrix.view(f"u{matrix.itemsize}")
    result = np.empty(matrix.shape[::-1], plain.dtype)
    for start in range(0, len(matrix), _BLOCK_ROWS):
        result[:, start : start + _BLOCK_ROWS] = plain[start : start + _BLOCK_ROWS].T
    return result.view(matrix.dtype)
