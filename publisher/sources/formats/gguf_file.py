"""GGUF files, as ComfyUI-GGUF, stable-diffusion.cpp and llama.cpp write them.

The `gguf` package knows the types and dequantizes them. The header is read here, because the package's
reader makes arrays for each word of a tokenizer, which takes seconds, and trusts every count that it finds.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from publisher.arrays import Array
from publisher.errors import SourceError, require_extra
from publisher.sources.formats.gguf_names import plain_name, plain_shape
from publisher.sources.formats.tensors import (
    DECODED_AT_ONCE,
    DTYPES,
    MAX_HEADER_SIZE,
    MAX_RANK,
    Extent,
    Header,
    WeightsFile,
    are_counts,
    require_apart,
)
from publisher.units import format_size

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# struct's codes for the types of metadata, by their numbers.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# ComfyUI-GGUF reshapes a weight whose rows are no whole number of blocks, and keeps its shape under this.
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."


@dataclass(frozen=True, kw_only=True)
class _QuantizedExtent(Extent):
    """`stored_shape` is the number of its rows in the file, and the bytes of each."""

    stored_shape: tuple[int, int]

    @property
    def quantization(self) -> str:
        return self.dtype

    @property
    def row_size(self) -> int | None:
        count, size = self.stored_shape
        is_whole = len(self.shape) > 1 and count and count % self.shape[0] == 0
        return count // self.shape[0] * size if is_whole else None

    def rows(self, start: int, stop: int) -> Self:
        count, size = self.stored_shape
        return replace(
            super().rows(start, stop), stored_shape=(count // self.shape[0] * (stop - start), size)
        )

    def _read(self) -> Array:
        return self.read_bytes(math.prod(self.stored_shape)).reshape(self.stored_shape)

    def _decoded(self, stored: Array) -> Array:
        import gguf

        kind = gguf.GGMLQuantizationType[self.dtype]
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = stored.reshape(-1, block_bytes)
        values, step = np.empty((len(blocks), block_size), np.float32), DECODED_AT_ONCE // block_size
        with np.errstate(all="ignore"):
            for start in range(0, len(blocks), step):
                # As one row, because the package goes through rows in small groups.
                part = gguf.dequantize(blocks[start : start + step].reshape(-1), kind)
                values[start : start + step] = part.reshape(-1, block_size)
        return values.reshape(self.shape)


class _Cursor:
    """Reads a header's values in turn. Past its end, it raises struct.error."""

    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, len(MAGIC)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self._data, self.position)
        self.position += count * struct.calcsize(f"<{code}")
        return values

    def text(self) -> str:
        (length,) = self.numbers("Q")
        return (
            str(self.numbers("s", min(length, MAX_HEADER_SIZE))[0].decode(errors="replace")) if length else ""
        )

    def value(self) -> Any:
        """None for a list that cannot be a shape, such as a tokenizer's words."""
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.numbers(_code_of(kind))[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind == _STRING:
            for _ in range(count):
                self._skip(_LENGTH.size + _LENGTH.unpack_from(self._data, self.position)[0])
        elif count <= MAX_RANK:
            return self.numbers(_code_of(kind), count)
        else:
            self._skip(count * struct.calcsize(f"<{_code_of(kind)}"))
        return None

    def _skip(self, count: int) -> None:
        self.position += count
        if self.position > len(self._data):
            raise struct.error


def _code_of(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"its metadata has a value of the unknown type {kind}")
    return _NUMBERS[kind]


def read_gguf(file: WeightsFile) -> Header:
    require_extra("build", "gguf")
    with file.path.open("rb") as handle:
        cursor = _Cursor(handle.read(MAX_HEADER_SIZE))
    try:
        return _read_header(file, cursor)
    except struct.error:
        if file.size <= MAX_HEADER_SIZE:
            raise file.truncated() from None
        raise file.damaged(f"its header is past the limit of {format_size(MAX_HEADER_SIZE)}") from None
    except ValueError as error:
        raise file.damaged(str(error)[:300]) from None


def _read_header(file: WeightsFile, cursor: _Cursor) -> Header:
    (version,) = cursor.numbers("I")
    if version not in _VERSIONS:
        raise SourceError(f"{file.label} is damaged, or is not a little-endian GGUF file of version 2 or 3.")
    tensor_count, value_count = cursor.numbers("Q", 2)
    metadata = {cursor.text(): cursor.value() for _ in range(value_count)}
    if metadata.get("split.count", 1) not in (0, 1):
        raise SourceError(f"{file.label} is one part of a model. Join them with `llama-gguf-split --merge`.")
    entries = [_read_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    extents, spans = {}, []
    for stored_name, shape, kind, offset in entries:
        original = metadata.get(_ORIGINAL_SHAPE + stored_name, plain_shape(stored_name, shape))
        if not are_counts(shape) or not are_counts(original) or math.prod(original) != math.prod(shape):
            raise ValueError(f"the shape of {stored_name} is malformed")
        name = plain_name(file, str(metadata.get("general.architecture")), stored_name)
        if name in extents:
            raise ValueError(f"it lists {stored_name} twice")
        dtype, stored_shape = _layout(file, stored_name, kind, shape)
        start = data_start + offset
        spans.append((start, start + math.prod(stored_shape), stored_name))
        if name is not None:
            fields = (file, name, dtype, original, start)
            is_plain = dtype in DTYPES
            extents[name] = (
                Extent(*fields) if is_plain else _QuantizedExtent(*fields, stored_shape=stored_shape)
            )
    require_apart(file, spans)
    return Header(extents, {key: text for key, text in metadata.items() if isinstance(text, str)})


def _read_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's name, shape, type and offset. The file lists the last axis first."""
    name, (rank,) = cursor.text(), cursor.numbers("I")
    if rank > MAX_RANK:
        raise ValueError(f"the shape of {name} is malformed")
    return name, cursor.numbers("Q", rank)[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]


def _layout(file: WeightsFile, name: str, number: int, shape: tuple[int, ...]) -> tuple[str, tuple[int, int]]:
    """The name of a tensor's type, and its rows and the bytes of each."""
    import gguf

    kind = next((each for each in gguf.GGMLQuantizationType if each == number), None)
    if kind is None or not (kind.name in DTYPES or hasattr(gguf.quants, kind.name)):
        raise file.unreadable(
            f"the gguf package cannot dequantize {name}, of type {kind.name if kind else number}"
        )
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    width = math.prod(shape[-1:])
    if width % block_size:
        raise ValueError(f"the rows of {name} are no whole number of {kind.name} blocks")
    return kind.name, (math.prod(shape[:-1]), width // block_size * block_bytes)
