"""Moves codes and scales from the order in which they are computed to that in which they are stored."""

import numpy as np

from publisher.arrays import Array
from publisher.template import BlockGrid
from publisher.weights.block_grid import Blocks, packed, unpacked
from publisher.weights.moving import transposed


def _with_other_origin(codes: Array, grid: BlockGrid) -> Array:
    """Flipping each code's highest bit makes a signed one of an unsigned one, and the reverse."""
    return codes ^ np.uint8(0x88 if grid.bits == 4 else 0x80)


def laid_out(blocks: Blocks, grid: BlockGrid, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The codes' bytes and the scales of a matrix of this shape, as they are stored."""
    codes, scales = blocks.codes, blocks.scales
    if grid.layout == "transposed":
        codes = packed(transposed(unpacked(codes.reshape(shape[0], -1), grid.bits)), grid.bits)
        scales = transposed(scales.reshape(shape[0], -1))
    return (codes if grid.layout == "unsigned" else _with_other_origin(codes, grid)), scales


def read_back(codes: Array, scales: Array, grid: BlockGrid, shape: tuple[int, ...]) -> Blocks:
    """Undoes `laid_out`."""
    codes = codes if grid.layout == "unsigned" else _with_other_origin(codes, grid)
    if grid.layout == "transposed":
        codes = packed(transposed(unpacked(codes.reshape(shape[1], -1), grid.bits)), grid.bits)
        scales = transposed(scales.reshape(-1, shape[0]))
    return Blocks(codes.reshape(scales.size, -1), scales.reshape(-1))
