"""The files that an ONNX graph reads, found without the onnx package, which the base install lacks."""

import mmap
from collections.abc import Iterator
from pathlib import Path

# Every field of onnx.proto through which a tensor can be reached, by message and field number.
_FIELDS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def external_locations(graph: Path) -> set[str]:
    """Raises ValueError if the file is no protobuf message."""
    locations = set()
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        pending = [("model", 0, len(data))]
        while pending:
            kind, start, end = pending.pop()
            if kind == "entry":
                entry = {number: data[first:last] for number, first, last in fields(data, start, end)}
                if entry.get(1) == b"location":
                    locations.add(entry.get(2, b"").decode())
                continue
            for number, first, last in fields(data, start, end):
                if child := _FIELDS[kind].get(number):
                    pending.append((child, first, last))
    return locations


def fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number and extent of each length-delimited field."""
    while position < end:
        key, position = _varint(data, position, end)
        wire_type = key & 7
        if wire_type == _VARINT:
            _, position = _varint(data, position, end)
        elif wire_type == _BYTES:
            length, start = _varint(data, position, end)
            position = start + length
            if position <= end:
                # Protobuf's own parser keeps 32 bits of a key, so a longer one must hide no tensor.
                yield (key & 0xFFFFFFFF) >> 3, start, position
        elif wire_type in (_FIXED64, _FIXED32):
            position += 8 if wire_type == _FIXED64 else 4
        else:
            raise ValueError("unknown wire type")
    if position != end:
        raise ValueError("a field is cut short")


def _varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise ValueError("a number is cut short")
