"""Reads an ONNX file's graph and steps over the weights embedded in it."""

import mmap
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from publisher.artifact.external_data import fields
from publisher.errors import SourceError

_GRAPH, _INITIALIZER = 7, 5
_TENSOR_DATA = {4, 5, 7, 9, 10}
# Smaller tensors may be shapes and axes, which shape inference needs.
_LARGEST_KEPT = 1024


def _merge_around(
    message: Message, data: mmap.mmap, start: int, end: int, cuts: list[tuple[int, int]]
) -> None:
    """Protobuf merges a message given in pieces. Each cut is the payload of a field numbered below 16."""
    for first, last in cuts:
        header = 1 + max(1, ((last - first).bit_length() + 6) // 7)
        message.MergeFromString(data[start : first - header])
        start = last
    message.MergeFromString(data[start:end])


def _payloads(data: mmap.mmap, start: int, end: int, numbers: set[int]) -> list[tuple[int, int]]:
    return [(first, last) for number, first, last in fields(data, start, end) if number in numbers]


def read_outline(path: Path) -> onnx.ModelProto:
    """The model, with no data in its large initializers."""
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            graphs = _payloads(data, 0, len(data), {_GRAPH})
            _merge_around(model, data, 0, len(data), graphs)
            for graph in graphs:
                tensors = _payloads(data, *graph, {_INITIALIZER})
                _merge_around(model.graph, data, *graph, tensors)
                for tensor in tensors:
                    large = [
                        cut
                        for cut in _payloads(data, *tensor, _TENSOR_DATA)
                        if cut[1] - cut[0] > _LARGEST_KEPT
                    ]
                    _merge_around(model.graph.initializer.add(), data, *tensor, large)
        if not graphs or not model.opset_import:
            raise ValueError("it has no graph or no opset")
    except (ValueError, DecodeError) as error:
        raise SourceError(
            f"{path} is not a whole ONNX model ({error}). If it was downloaded, or is a Git LFS pointer, "
            "fetch it again."
        ) from error
    return model
