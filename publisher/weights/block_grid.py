"""Rounds a matrix to 4 or 8 bits, in blocks along its rows that have a scale each.

A weight stands for `(code - middle) * scale`, where `middle` is 8 or 128. There are no zero points. The
search for a scale counts in integers, and all else is single IEEE operations, so every CPU gives equal bytes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from publisher.arrays import Array
from publisher.template import BlockGrid
from publisher.weights.moving import FP32, cast

# The candidates for a block's scale, as how many steps its largest weight lies from zero. None moves that
# weight by more than half a step: clipping it lowers the weights' own error, and raises the network's.
# There may be up to eight.
_REACHES = {
    4: (8, 8.4375, 8.25, 8.125, 7.8125, 7.625, 7.4375, 7.25),
    8: (128, 127.25, 126.5, 125.75),
}
# The values that are worked on at a time, so that they stay in the CPU's cache.
_TILE = 2**17
_SMALLEST_FP16 = np.float32(2**-24)
_SMALLEST_NORMAL_FP16 = np.float32(2**-14)
# A block of smaller weights is as good as zero, and the reciprocal of its scale would overflow.
_SMALLEST_PEAK = np.float32(2**-100)


@dataclass(frozen=True)
class Blocks:
    """`codes` has a row of bytes for each block, low bits first. `scales` has a number for each."""

    codes: Array
    scales: Array

    def part(self, run: slice) -> "Blocks":
        return Blocks(self.codes[run], self.scales[run])


def tiles(count: int, grid: BlockGrid) -> Iterator[slice]:
    """This many blocks, in runs that are quick to work on."""
    step = _TILE // grid.size
    return (slice(start, start + step) for start in range(0, count, step))


def reaches(grid: BlockGrid) -> Array:
    """A scale that may be negative lets the largest weight have the lowest code, which has no opposite."""
    return np.array(_REACHES[grid.bits], np.float32) - np.float32(grid.positive_scales)


def smallest_exact_scale(grid: BlockGrid) -> np.float32:
    """Up to this, a scale may be larger than its block needs."""
    return _SMALLEST_NORMAL_FP16 if grid.scale_type == "float16" else _SMALLEST_PEAK


def _best_reach(columns: Array, peak: Array, opposite: Array, grid: BlockGrid) -> Array:
    """For each column, which is a block, the candidate with the least squared error."""
    candidates, fraction_bits = reaches(grid), grid.bits + 6
    fixed = (columns * (np.float32(2**fraction_bits) / peak)).astype(np.int16)
    work, errors = np.empty_like(fixed), np.empty((len(candidates), len(peak)), np.uint16)
    for reach, error in zip(candidates, errors, strict=True):
        # One step is 2**16 here, so what is left after the product wraps around is its rounding error.
        np.multiply(fixed, np.int16(reach * 2 ** (16 - fraction_bits)), out=work)
        work >>= 8
        work *= work
        work >>= 6
        np.add.reduce(work.view(np.uint16), axis=0, out=error)
    # The largest weight of the other sign may round to a code that does not exist, and get the one before.
    excess = np.maximum(candidates[:, None] * (opposite / peak) - np.float32(grid.middle - 0.5), 0)
    in_steps = errors * np.float32(2**-10) + excess * np.float32(2)
    # Such floats sort as their bits do. With its number in the last of those, the least is found quickly.
    ranks = (in_steps / np.square(candidates[:, None])).view(np.int32) & ~7
    return candidates[(ranks | np.arange(len(candidates), dtype=np.int32)[:, None]).min(axis=0) & 7]  # type: ignore[no-any-return]


def _as_stored(scales: Array, peak: Array, grid: BlockGrid) -> Array:
    """The codes are chosen for the scale that the graph has, and not for the one before rounding."""
    if grid.scale_type == "float16":
        # Subnormal scales have few digits, and are rounded up so that they still cover their blocks.
        coarse = np.ceil(scales / _SMALLEST_FP16) * _SMALLEST_FP16
        scales = np.where(scales < _SMALLEST_NORMAL_FP16, coarse, scales)
        scales = np.where(peak > np.finfo(np.float16).max, np.inf, scales)
    return scales.astype(grid.scale_type).astype(np.float32)


def _packed_rows(columns: Array, bits: int) -> Array:
    """The codes of each column as a row of bytes. Joined into words first, they are fewer to transpose."""
    while bits < 32:
        word = np.dtype(f"<u{bits // 4}")
        joined = columns[1::2].astype(word)
        joined *= word.type(1 << bits)
        joined += columns[::2]
        columns, bits = joined, 2 * bits
    return columns.T.copy().view(np.uint8)


def _round_tile(blocks: Array, grid: BlockGrid) -> tuple[Array, Array]:
    # With a block in each column, numpy works on many blocks at once.
    columns = cast(blocks.view(f"u{blocks.itemsize}").T.copy().view(blocks.dtype), FP32)
    above, below = columns.max(axis=0), -columns.min(axis=0)
    peak = np.maximum(np.maximum(above, below), _SMALLEST_PEAK)
    scales = peak / _best_reach(columns, peak, np.minimum(above, below), grid)
    scales = _as_stored(scales, peak, grid)
    scales = scales if grid.positive_scales else np.where(above > below, -scales, scales)
    columns *= 1 / scales
    np.rint(columns, out=columns)
    columns.clip(-grid.middle, grid.middle - 1, out=columns)
    codes = columns.astype(np.int8).view(np.uint8)
    codes += np.uint8(grid.middle)
    return _packed_rows(codes, grid.bits), scales


def empty_blocks(shape: tuple[int, ...], grid: BlockGrid) -> Blocks:
    count = math.prod(shape) // grid.size
    return Blocks(np.empty((count, grid.size * grid.bits // 8), np.uint8), np.empty(count, grid.scale_type))


def round_into(result: Blocks, weights: Array, grid: BlockGrid) -> Blocks:
    """A weight that is not finite, or does not fit the scales' type, gives a scale that is not finite."""
    blocks = weights.reshape(-1, grid.size)
    with np.errstate(all="ignore"):
        for tile in tiles(len(blocks), grid):
            result.codes[tile], result.scales[tile] = _round_tile(blocks[tile], grid)
    return result


def round_to_blocks(matrix: Array, grid: BlockGrid) -> Blocks:
    return round_into(empty_blocks(matrix.shape, grid), matrix, grid)


def unpacked(codes: Array, bits: int) -> Array:
    """A byte for each code."""
    if bits == 8:
        return codes
    pairs = codes.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def packed(codes: Array, bits: int) -> Array:
    """Undoes `unpacked`."""
    if bits == 8:
        return codes
    pairs = codes.view("<u2")
    return np.asarray(pairs | pairs >> 4, np.uint8)


def steps_of(codes: Array, grid: BlockGrid) -> Array:
    """How many steps from zero each weight of these blocks lies."""
    return (unpacked(codes, grid.bits) - np.uint8(grid.middle)).view(np.int8)


def dequantized(blocks: Blocks, grid: BlockGrid) -> Array:
    """The weights that the blocks stand for, in fp32 and with a row for each block."""
    weights = np.empty((len(blocks.codes), grid.size), np.float32)
    for tile in tiles(len(weights), grid):
        weights[tile] = steps_of(blocks.codes[tile], grid)
        weights[tile] *= blocks.scales[tile, None].astype(np.float32)
    return weights
