"""Rounding to blocks, held against onnxruntime's own quantizer and kernels."""

import hashlib
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from publisher.checkpoint import StoredTensor
from publisher.errors import BuildError, SourceError
from publisher.template import BlockGrid, Weight
from publisher.weights.block_grid import dequantized, round_to_blocks
from publisher.weights.block_layouts import read_back
from publisher.weights.evaluation import evaluate, evaluate_blocks
from publisher.weights.tracing_back import traced_back
from tests.round_to_nearest import rounded_by_onnxruntime


def bell_curve(rows, columns):
    """Made in integers, so that it is the same everywhere. bf16 holds its values."""
    digits = np.frombuffer(hashlib.shake_128(b"weights").digest(rows * columns * 6), np.uint8)
    return ((digits.reshape(rows, columns, 6).sum(-1) // 6 - 127.5) / 1024).astype(np.float32)


def stored(matrix, grid):
    codes, _ = Weight.stored("w", matrix.shape).in_blocks(grid)
    return evaluate_blocks(codes, {"w": StoredTensor(matrix.shape, matrix.copy)})


def error_of(rounded, matrix):
    return np.linalg.norm(rounded.reshape(matrix.shape) - matrix) / np.linalg.norm(matrix)


def digest():
    matrix = bell_curve(1100, 256)
    grids = [BlockGrid(bits=4, size=128), BlockGrid(bits=8, size=32, scale_type="float16")]
    return hashlib.sha256(
        b"".join(part.tobytes() for grid in grids for part in stored(matrix, grid))
    ).hexdigest()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [32, 128])
def test_it_errs_less_than_onnxruntimes_rounding(bits, size):
    matrix, grid = (
        np.random.default_rng(0).standard_normal((256, 512), np.float32),
        BlockGrid(bits=bits, size=size),
    )
    ours = error_of(dequantized(round_to_blocks(matrix, grid), grid), matrix)
    assert ours < 0.98 * error_of(rounded_by_onnxruntime(matrix, bits, size), matrix)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("layout", ["unsigned", "transposed"])
def test_onnxruntime_reads_the_weights_that_we_do(bits, layout):
    matrix, grid = bell_curve(6, 96), BlockGrid(bits=bits, size=32, layout=layout, positive_scales=bits == 8)
    (codes, scales), shapes = stored(matrix, grid), Weight.stored("w", matrix.shape).in_blocks(grid)
    if layout == "unsigned":
        settings = {"K": 96, "N": 6, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
        kind, nodes = TensorProto.UINT8, [helper.make_node("MatMulNBits", ["x", "c", "s"], ["y"], **settings)]
    else:
        kind = TensorProto.INT4 if bits == 4 else TensorProto.INT8
        nodes = [helper.make_node("DequantizeLinear", ["c", "s"], ["y"], axis=0, block_size=32)]
    tensors = [
        helper.make_tensor("c", kind, shapes[0].shape, codes.tobytes(), raw=True),
        helper.make_tensor("s", TensorProto.FLOAT, shapes[1].shape, scales.tobytes(), raw=True),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", [x], [y], tensors), opset_imports=opsets, ir_version=10
    )
    (read,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.eye(96, dtype="f")})

    ours = dequantized(read_back(codes, scales, grid, matrix.shape), grid)
    np.testing.assert_allclose(read.T, ours.reshape(matrix.shape), atol=1e-7)
    assert error_of(read.T, matrix) < (0.1 if bits == 4 else 0.006)
    assert (scales > 0).all() == grid.positive_scales


def test_the_bytes_are_the_same_on_any_cpu_and_from_any_type():
    assert digest() == "788c77e2d1cf23297c3f14248a3b71055c03424be7bf6f5959735ac0d0d9052f"
    newer = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
    code = "from tests.weights.test_block_grid import digest; print(digest())"
    oldest = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"NPY_DISABLE_CPU_FEATURES": newer}
    )
    assert oldest.decode().strip() == digest()

    matrix, grid = bell_curve(8, 64), BlockGrid(bits=4, size=32)
    for dtype in (ml_dtypes.bfloat16, np.float16, np.float64):
        assert all(map(np.array_equal, stored(matrix.astype(dtype), grid), stored(matrix, grid)))


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.09), (8, 0.007)])
def test_subnormal_fp16_scales_still_cover_their_blocks(bits, limit):
    matrix, grid = bell_curve(64, 64) / 1024, BlockGrid(bits=bits, size=32, scale_type="float16")
    matrix[0] = 0
    blocks = round_to_blocks(matrix, grid)
    rounded = dequantized(blocks, grid)
    assert np.abs(blocks.scales).max() < 2**-14 and not rounded[:2].any()
    assert error_of(rounded, matrix) < limit


@pytest.mark.parametrize(
    ("value", "failure", "cause"),
    [(np.nan, SourceError, "NaN"), (-np.inf, SourceError, "NaN"), (1e5, BuildError, "does not fit float16")],
)
def test_a_weight_that_cannot_be_stored_is_named(value, failure, cause):
    matrix = bell_curve(4, 64)
    matrix[2, 5] = value
    with pytest.raises(failure, match=f" w .*{cause}"):
        stored(matrix, BlockGrid(bits=4, size=32, scale_type="float16"))


def test_a_rearranged_weight_is_traced_back_to_its_tensors():
    arrays = {"a": bell_curve(4, 6), "b": bell_curve(8, 6)[::-1].copy()}
    a, b = (Weight.stored(name, array.shape) for name, array in arrays.items())
    joined = Weight.concat([a.scale(0.25), b.rows(2, 6)], 0)
    weight = joined.reshape(2, 4, 6).transpose(1, 2, 0).pad(1, 8).reshape(4, -1)
    values = evaluate(
        weight, {name: StoredTensor(each.shape, each.copy) for name, each in arrays.items()}, np.dtype("f")
    )
    arrays["b"][[0, 1, 6, 7]] = np.nan
    for name, array in arrays.items():
        (found,) = traced_back(weight, values, name)
        np.testing.assert_array_equal(found, array)
