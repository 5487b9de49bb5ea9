"""Reads weights in blocks back from their files, to hold them against the source and give them to torch."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from publisher.arrays import Array
from publisher.checkpoint import StoredTensor
from publisher.errors import CheckError
from publisher.template import BlockGrid, Template, Weight
from publisher.weights.block_grid import Blocks, dequantized, reaches, smallest_exact_scale, steps_of, tiles
from publisher.weights.block_layouts import read_back
from publisher.weights.evaluation import narrow_pieces
from publisher.weights.moving import FP32, cast
from publisher.weights.shared_reads import read_once
from publisher.weights.tracing_back import traced_back
from publisher.weights.writer import WORKERS

# What fp32's own rounding can add to a distance, in steps.
_STEP_SLACK = 1e-4
# The share by which storing a scale can change it.
_SCALE_SLACK = {"float32": 2**-20, "float16": 2**-10, "bfloat16": 2**-7}


@dataclass(frozen=True)
class _Matrix:
    """`codes` and `scales` are the names of its initializers."""

    weight: Weight
    grid: BlockGrid
    codes: str
    scales: str


def _fault_in(exact: Array, blocks: Blocks, grid: BlockGrid) -> str | None:
    """Each code must be the nearest to its weight, and each scale in the range that the search has."""
    scales, candidates = cast(blocks.scales, FP32), reaches(grid)
    slack = _SCALE_SLACK[grid.scale_type]
    with np.errstate(all="ignore"):
        in_steps = exact / scales[:, None]
    sizes = np.abs(in_steps)
    # Eight flags at a time, which is quicker along short rows.
    is_filled = (sizes >= candidates.min() * (1 - slack)).view(np.uint64).any(axis=1)
    is_filled |= np.abs(scales) <= smallest_exact_scale(grid)
    if not (sizes.max() <= candidates.max() * (1 + slack) and is_filled.all()):
        return "a scale that does not fit the source's weights"
    in_steps.clip(-grid.middle, grid.middle - 1, out=in_steps)
    in_steps -= steps_of(blocks.codes, grid)
    if np.abs(in_steps, out=in_steps).max() > 0.5 + _STEP_SLACK:
        return "a code that is not the nearest to the source's weight"
    return None


class StoredBlocks:
    """The matrices that the ONNX graph at `path` has in blocks. No scale is searched for again."""

    def __init__(self, path: Path, template: Template) -> None:
        self._folder = path.parent
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        names = {(weight.op, weight.rounding): name for name, weight in template.weights.items()}
        self._matrices = [
            _Matrix(*rounding, name, names["block_scales", rounding])
            for (op, rounding), name in names.items()
            if rounding and op == "block_codes"
        ]

    def _bytes(self, name: str) -> Array:
        place = onnx.external_data_helper.ExternalDataInfo(self._initializers[name])
        return np.fromfile(
            self._folder / place.location, np.uint8, place.length or 0, offset=place.offset or 0
        )

    def _read(self, matrix: _Matrix) -> Blocks:
        scales = self._bytes(matrix.scales).view(matrix.grid.scale_type)
        return read_back(self._bytes(matrix.codes), scales, matrix.grid, matrix.weight.shape)

    def require_rounding_of(self, tensors: Mapping[str, StoredTensor]) -> None:
        """Raises CheckError unless every block is a rounding of what these tensors give."""
        shared = read_once((matrix.weight for matrix in self._matrices), tensors)

        def require(matrix: _Matrix) -> None:
            stored, grid, start = self._read(matrix), matrix.grid, 0
            for piece in narrow_pieces(matrix.weight, shared, FP32):
                exact = piece.reshape(-1, grid.size)
                blocks = stored.part(slice(start, start := start + len(exact)))
                for tile in tiles(len(exact), grid):
                    if fault := _fault_in(cast(exact[tile], FP32), blocks.part(tile), grid):
                        raise CheckError(f"its weight {matrix.codes} has {fault}.")

        pool = ThreadPoolExecutor(WORKERS)
        try:
            list(pool.map(require, self._matrices))
        finally:
            pool.shutdown(cancel_futures=True)

    def _dequantized(self, name: str, matrices: list[_Matrix]) -> Array:
        def uses(matrix: _Matrix) -> list[Array]:
            values = dequantized(self._read(matrix), matrix.grid).reshape(matrix.weight.shape)
            return list(traced_back(matrix.weight, values, name))

        result, *others = (use for matrix in matrices for use in uses(matrix))
        for other in others:
            np.copyto(result, other, where=np.isnan(result))
        # Rows that the graph has no use for.
        if matrices[0].weight.op != "load":
            np.copyto(result, 0, where=np.isnan(result))
        return np.ascontiguousarray(result)

    def dequantized_tensors(self, source: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Those of the source's tensors that are in blocks, with the values that the blocks stand for."""
        users: dict[str, list[_Matrix]] = {}
        for matrix in self._matrices:
            for name in dict.fromkeys(load.name for load in matrix.weight.loads()):
                users.setdefault(name, []).append(matrix)
        return {
            name: StoredTensor(source[name].shape, partial(self._dequantized, name, matrices))
            for name, matrices in users.items()
        }
