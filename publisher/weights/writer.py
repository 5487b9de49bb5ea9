"""Fills a template: each initializer is computed, written and hashed, and then let go."""

import math
import os
from collections import deque
from collections.abc import Callable, Mapping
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
from publisher.weights.evaluation import evaluate
from publisher.weights.shared_reads import read_once

PAGE = 4096
# Windows maps files only at multiples of this. Small tensors would be mostly padding at that distance.
GRANULE = 65536
LARGE = 2**20
# Bytes computed ahead of the hash, which has to take them in order.
LOOK_AHEAD = 192 * 2**20
WORKERS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class _Slot:
    tensor: onnx.TensorProto
    offset: int
    length: int


def _lay_out(tensors: list[onnx.TensorProto], shard_size: int) -> dict[str, list[_Slot]]:
    """A tensor larger than `shard_size` gets a file to itself."""
    shards: list[list[_Slot]] = []
    end = 0
    for tensor in tensors:
        length = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        offset = end + -end % (GRANULE if length >= LARGE else PAGE)
        if not shards or offset + length > shard_size:
            shards.append([])
            offset = 0
        shards[-1].append(_Slot(tensor, offset, length))
        end = offset + length
    if len(shards) == 1:
        return {WEIGHTS_FILE: shards[0]}
    return {f"weights-{number:05}-of-{len(shards):05}.pb": slots for number, slots in enumerate(shards, 1)}


def _write_shard(
    path: Path,
    slots: list[_Slot],
    compute: Callable[[onnx.TensorProto], Array],
    advance: Callable[[int], None],
) -> FileEntry:
    def fill(slot: _Slot) -> memoryview:
        data = compute(slot.tensor).reshape(-1).view(np.uint8).data
        assert len(data) == slot.length, slot.tensor.name
        with path.open("r+b") as file:
            file.seek(slot.offset)
            file.write(data)
        return data

    path.write_bytes(b"")
    hasher = FileHasher()
    running: deque[Future[memoryview]] = deque()
    submitted = end = 0
    pool = ThreadPoolExecutor(WORKERS)
    try:
        for slot in slots:
            while submitted < len(slots) and slots[submitted].offset < slot.offset + LOOK_AHEAD:
                running.append(pool.submit(fill, slots[submitted]))
                submitted += 1
            hasher.update(bytes(slot.offset - end))
            hasher.update(running.popleft().result())
            advance(slot.offset + slot.length - end)
            end = slot.offset + slot.length
    finally:
        pool.shutdown(cancel_futures=True)
    return hasher.entry()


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
    tensors = read_once(weights.values(), tensors)

    def compute(tensor: onnx.TensorProto) -> Array:
        return evaluate(weights[tensor.name], tensors, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))

    with events.step(label, size) as advance:
        files = {name: _write_shard(folder / name, slots, compute, advance) for name, slots in shards.items()}
    places = {
        slot.tensor.name: (name, slot.offset, slot.length) for name, slots in shards.items() for slot in slots
    }
    return {name: _write_graph(each, places, folder / name) for name, each in protos.items()} | files
