"""Fills a template: each initializer is computed, written and let go, while the files are hashed."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from publisher import events
from publisher.arrays import Array
from publisher.artifact.checksums import FileHasher, entry_of
from publisher.artifact.disk import require_space
from publisher.artifact.manifest import FileEntry
from publisher.checkpoint import StoredTensor
from publisher.template import WEIGHTS_FILE, Weight
from publisher.weights.evaluation import evaluate_blocks, pieces
from publisher.weights.shared_reads import read_once

PAGE = 4096
# Windows maps files only at multiples of this. Small tensors would be mostly padding at that distance.
GRANULE = 65536
LARGE = 2**20
_HASHED_AT_ONCE = 2**19
WORKERS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class _Slot:
    """Where an initializer's data lies."""

    tensor: onnx.TensorProto
    file: str
    offset: int
    length: int


def _length(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.INT4:
        return math.prod(tensor.dims) // 2
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _lay_out(tensors: list[onnx.TensorProto], shard_size: int) -> dict[str, list[_Slot]]:
    """A tensor larger than `shard_size` gets a file to itself."""
    shards: list[list[tuple[onnx.TensorProto, int]]] = []
    end = 0
    for tensor in tensors:
        length = _length(tensor)
        offset = end + -end % (GRANULE if length >= LARGE else PAGE)
        if not shards or offset + length > shard_size:
            shards.append([])
            offset = 0
        shards[-1].append((tensor, offset))
        end = offset + length
    names = [f"weights-{number + 1:05}-of-{len(shards):05}.pb" for number in range(len(shards))]
    return {
        name: [_Slot(tensor, name, offset, _length(tensor)) for tensor, offset in shard]
        for name, shard in zip([WEIGHTS_FILE] if len(shards) == 1 else names, shards, strict=True)
    }


def _jobs(slots: Iterable[_Slot], weights: Mapping[str, Weight]) -> list[list[_Slot]]:
    """The slots that are computed together: a matrix's codes and then its scales, or any other alone."""
    jobs: dict[object, list[_Slot]] = {}
    for slot in slots:
        jobs.setdefault(weights[slot.tensor.name].rounding or slot.tensor.name, []).append(slot)
    return [sorted(job, key=lambda slot: weights[slot.tensor.name].op) for job in jobs.values()]


def _fill(folder: Path, slot: _Slot, arrays: Iterable[Array]) -> None:
    with (folder / slot.file).open("r+b") as file:
        file.seek(slot.offset)
        for array in arrays:
            file.write(array.reshape(-1).view(np.uint8).data)
        assert file.tell() == slot.offset + slot.length, slot.tensor.name


def _hash(path: Path, ends: Iterator[int], advance: Callable[[int], None]) -> FileEntry:
    """Read the file back as it is written, up to each of `ends` in turn. No result has to wait in memory."""
    hasher, buffer = FileHasher(), memoryview(bytearray(_HASHED_AT_ONCE))
    with path.open("rb", buffering=0) as file:
        for end in ends:
            count = end - file.tell()
            while left := end - file.tell():
                if not (read := file.readinto(buffer[:left])):
                    raise OSError(f"{path} became shorter while it was written")
                hasher.update(buffer[:read])
            advance(count)
    return hasher.entry()


def _write_shards(
    shards: Mapping[str, list[_Slot]],
    weights: Mapping[str, Weight],
    tensors: Mapping[str, StoredTensor],
    folder: Path,
    advance: Callable[[int], None],
) -> dict[str, FileEntry]:
    jobs = _jobs((slot for slots in shards.values() for slot in slots), weights)
    tensors = read_once((weights[job[0].tensor.name] for job in jobs), tensors)

    def run(job: list[_Slot]) -> None:
        tensor = job[0].tensor
        weight, dtype = weights[tensor.name], onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if weight.rounding:
            for slot, array in zip(job, evaluate_blocks(weight, tensors), strict=True):
                _fill(folder, slot, [array])
        else:
            _fill(folder, job[0], pieces(weight, tensors, dtype))

    def ends(slots: list[_Slot]) -> Iterator[int]:
        for slot in slots:
            running[slot.tensor.name].result()
            yield slot.offset + slot.length

    for name in shards:
        (folder / name).write_bytes(b"")
    running: dict[str, Future[None]] = {}
    pool = ThreadPoolExecutor(WORKERS)
    try:
        for job in jobs:
            running |= dict.fromkeys((slot.tensor.name for slot in job), pool.submit(run, job))
        return {name: _hash(folder / name, ends(slots), advance) for name, slots in shards.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _write_graph(proto: onnx.ModelProto, places: Mapping[str, tuple[str, int, int]], path: Path) -> FileEntry:
    for tensor in proto.graph.initializer:
        if tensor.name in places:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            del tensor.external_data[:]
            for key, value in zip(("location", "offset", "length"), places[tensor.name], strict=True):
                tensor.external_data.add(key=key, value=str(value))
    data = proto.SerializeToString(deterministic=True)
    path.write_bytes(data)
    return entry_of(data)


def write_graphs(
    models: Mapping[str, bytes],
    weights: Mapping[str, Weight],
    tensors: Mapping[str, StoredTensor],
    folder: Path,
    shard_size: int,
    label: str,
) -> dict[str, FileEntry]:
    """Write each graph under its name, and once the data of `weights`, which they all have as initializers.

    Gives each file's hashes.
    """
    protos = {name: onnx.load_from_string(model) for name, model in models.items()}
    proto = next(iter(protos.values()))
    shards = _lay_out([tensor for tensor in proto.graph.initializer if tensor.name in weights], shard_size)
    size = sum(slots[-1].offset + slots[-1].length for slots in shards.values())
    require_space(folder, size)
    with events.step(label, size) as advance:
        files = _write_shards(shards, weights, tensors, folder, advance)
    places = {
        slot.tensor.name: (name, slot.offset, slot.length) for name, slots in shards.items() for slot in slots
    }
    return {name: _write_graph(each, places, folder / name) for name, each in protos.items()} | files
