"""Computes one initializer from a checkpoint's tensors, with numpy and without torch."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from publisher.arrays import Array
from publisher.checkpoint import StoredTensor
from publisher.errors import BuildError, PublisherError, SourceError
from publisher.template import Template, Weight
from publisher.weights.block_grid import empty_blocks, round_into
from publisher.weights.block_layouts import laid_out
from publisher.weights.int8_grid import in_steps, int8_steps, per_step
from publisher.weights.moving import BF16, FP16, FP32, cast, transposed

# The bits of infinity, and the sign's, in floats of 16 bits.
_INFINITY, _SIGN = {FP16: 0x7C00, BF16: 0x7F80}, 0x8000
# The values that are converted at a time, so that a large weight is never whole in a wider type.
_PIECE = 2**18
# A larger tensor is read in parts. Qwen3's table of tokens takes 1.6 GB when it comes out of a GGUF file.
_MOST_READ = 2**26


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
    """Does arithmetic in fp32, and moves data in the source's type or in `dtype`, whichever is narrower."""
    if weight.op == "load":
        array = tensors[weight.name].read()
        return array if array.itemsize <= dtype.itemsize else cast(array, dtype)
    if weight.op in ("scale", "sum", "int8_steps", "in_steps", "per_step"):
        first, *others = (cast(_compute(operand, tensors, FP32), FP32) for operand in weight.operands)
        return cast(_arithmetic(weight, first, *others), dtype)
    operands = [_compute(operand, tensors, dtype) for operand in weight.operands]
    match weight.op:
        case "rows":
            return operands[0][slice(*weight.indices)]
        case "reshape":
            return operands[0].reshape(weight.shape)
        case "transpose":
            is_matrix = weight.indices == (1, 0)
            return transposed(operands[0]) if is_matrix else operands[0].transpose(weight.indices)
        case "pad":
            sizes = zip(weight.shape, operands[0].shape, strict=True)
            return np.pad(operands[0], [(0, wanted - size) for wanted, size in sizes])
    assert weight.op == "concat", weight.op
    is_mixed = len({each.dtype for each in operands}) > 1
    return np.concatenate([cast(each, dtype) if is_mixed else each for each in operands], weight.indices[0])


def _parts(weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]) -> Iterator[Array]:
    """The weight's rows in order."""
    count = min(math.ceil(math.prod(weight.shape) / _MOST_READ), math.prod(weight.shape[:1]))
    rows = tensors[weight.name].rows if weight.op == "load" and count > 1 else None
    if rows is None:
        yield _compute(weight, tensors, dtype)
        return
    for start, stop in pairwise(weight.shape[0] * at // count for at in range(count + 1)):
        yield _compute(weight, {weight.name: rows(start, stop)}, dtype)


def narrow_pieces(
    weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]
) -> Iterator[Array]:
    """The weight's values in order, in `dtype` or in a narrower type that holds them.

    The arrays are flat. Each ends with a row, or has a length that is a power of two.
    """
    is_scaled = weight.op == "scale"
    parts = _parts(weight.operands[0], tensors, FP32) if is_scaled else _parts(weight, tensors, dtype)
    for part in map(np.ascontiguousarray, parts):
        for start in range(0, max(part.size, 1), _PIECE):
            piece = part.reshape(-1)[start : start + _PIECE]
            yield cast(_arithmetic(weight, cast(piece, FP32)), dtype) if is_scaled else piece


def _is_finite(array: Array) -> bool:
    infinity = _INFINITY.get(array.dtype)
    if infinity is None or not array.size:
        return bool(np.isfinite(array).all())
    # As integers, the largest positive and the largest negative number; numpy's own test is far slower.
    return bool(array.view(np.int16).max() < infinity and array.view(np.uint16).max() < _SIGN + infinity)


def pieces(weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]) -> Iterator[Array]:
    """The weight's values in order, as flat arrays that hold only finite numbers."""
    for narrow in narrow_pieces(weight, tensors, dtype):
        piece = cast(narrow, dtype)
        if not _is_finite(piece):
            raise _not_finite(weight, tensors, dtype)
        yield piece


def evaluate(weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]) -> Array:
    """A contiguous array that holds only finite numbers."""
    array = np.ascontiguousarray(cast(_compute(weight, tensors, dtype), dtype))
    if not _is_finite(array):
        raise _not_finite(weight, tensors, dtype)
    return array


def evaluate_blocks(codes: Weight, tensors: Mapping[str, StoredTensor]) -> tuple[Array, Array]:
    """The bytes of the codes, and the scales that go with them."""
    (matrix,), grid = codes.operands, codes.grid
    assert grid is not None
    blocks, start = empty_blocks(matrix.shape, grid), 0
    for piece in narrow_pieces(matrix, tensors, FP32):
        round_into(blocks.part(slice(start, start := start + piece.size // grid.size)), piece, grid)
    if not _is_finite(blocks.scales):
        raise _not_finite(matrix, tensors, blocks.scales.dtype)
    return laid_out(blocks, grid, matrix.shape)


def _not_finite(weight: Weight, tensors: Mapping[str, StoredTensor], dtype: np.dtype[Any]) -> PublisherError:
    peaks = {load.name: float(np.abs(tensors[load.name].read()).max()) for load in weight.loads()}
    for name, peak in peaks.items():
        if not np.isfinite(peak):
            return SourceError(
                f"The checkpoint's {name} holds NaN or infinity: it is damaged, or a merge went wrong."
            )
    name = max(peaks, key=peaks.__getitem__)
    return BuildError(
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
