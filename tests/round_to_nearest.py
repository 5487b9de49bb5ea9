"""onnxruntime's own quantizer for MatMulNBits, which our choice of scales is measured against."""

import numpy as np
from onnxruntime.capi import _pybind_state


def rounded_by_onnxruntime(matrix, bits, size):
    """The weights that its symmetric blocks stand for, which take as many bytes as ours.

    These are the functions that its `MatMulNBitsQuantizer` calls by default.
    """
    rows, count = len(matrix), matrix.shape[1] // size
    codes, scales = np.zeros((rows, count, size * bits // 8), np.uint8), np.zeros((rows, count), np.float32)
    quantize = getattr(_pybind_state, f"quantize_matmul_{bits}bits")
    unused = np.zeros((rows, count), np.uint8)
    quantize(codes, np.ascontiguousarray(matrix.T), scales, unused, size, *matrix.shape, True)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(rows, count, size)
    return ((codes.astype(np.float32) - 2 ** (bits - 1)) * scales[..., None]).reshape(matrix.shape)
