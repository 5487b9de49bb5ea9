"""Tensors where they lie in a file."""

import math
import re
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from os import fstat
from pathlib import Path
from typing import Any, BinaryIO, Self

import ml_dtypes
import numpy as np

from publisher.arrays import Array
from publisher.checkpoint import StoredTensor, Tensors
from publisher.errors import SourceError
from publisher.sources.formats.zeros import has_hole
from publisher.sources.locations.hashes import state_of
from publisher.sources.locations.places import reporting_file_errors

MAX_HEADER_SIZE = 32 * 10**6
MAX_RANK = 8
# Decoding this many values at a time keeps what it needs on the way in the CPU's cache.
DECODED_AT_ONCE = 2**16

# By safetensors' names.
DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "BOOL": np.dtype("?"),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


class DamagedTensorError(SourceError):
    """One tensor's values are ruined, and the rest of its file may be sound."""


@dataclass(frozen=True)
class WeightsFile:
    """`state` is the file's when its header was read.

    `may_be_zero` matches the weights that may be all zeros.
    """

    path: Path
    label: str
    state: tuple[int, ...]
    may_be_zero: re.Pattern[str] | None = None

    @property
    def size(self) -> int:
        return self.state[0]

    def damaged(self, cause: str) -> SourceError:
        return SourceError(f"{self.label} is damaged: {cause}. Download or copy it again.")

    def unreadable(self, evidence: str) -> SourceError:
        return SourceError(
            f"{self.label} is quantized in a way that cannot be read: {evidence[:300]}. "
            "Use the fp32, fp16, bf16, fp8 or GGUF file."
        )

    def truncated(self, needed: int | None = None) -> SourceError:
        sizes = f": it has {self.size:,} of at least {needed:,} bytes" if needed else ""
        return SourceError(f"{self.label} is truncated{sizes}. Download or copy it again.")


@dataclass(frozen=True)
class Contents:
    """What a weights file holds.

    `metadata` is the text in a safetensors header, or beside a pickle's tensors. `notes` are sentences for
    the card.
    """

    label: str
    tensors: Tensors
    metadata: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Extent:
    """A tensor's bytes. `strides` count elements; `member` is the compressed zip entry that holds them."""

    file: WeightsFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None = None
    member: str | None = None

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def quantization(self) -> str | None:
        """The name of its type, if that has fewer than 16 bits."""
        return "fp8" if self.dtype.startswith("F8") else None

    def stored(self) -> StoredTensor:
        def rows(start: int, stop: int) -> StoredTensor:
            return self.rows(start, stop).stored()

        return StoredTensor(
            self.shape, self.read, self._map if self._is_mappable else None, rows if self.row_size else None
        )

    @property
    def row_size(self) -> int | None:
        """The bytes of each row, if rows can be read by themselves."""
        is_plain = self.dtype in DTYPES and self.strides is None and len(self.shape) > 1
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize if is_plain else None

    def rows(self, start: int, stop: int) -> Self:
        assert self.row_size
        return replace(
            self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * self.row_size
        )

    @property
    def _is_mappable(self) -> bool:
        is_plain = self.dtype in ("F32", "F16", "BF16") and self.strides is None and self.span > 0
        return is_plain and self.offset % DTYPES[self.dtype].itemsize == 0

    def _map(self) -> Array:
        with reporting_file_errors(), self.file.path.open("rb") as handle:
            self._require_unchanged(handle)
            return np.memmap(handle, DTYPES[self.dtype], "c", self.offset, (self.span,)).reshape(self.shape)

    def _require_unchanged(self, handle: BinaryIO) -> None:
        if state_of(fstat(handle.fileno())) != self.file.state:
            raise SourceError(f"{self.file.label} has changed since this command began. Run it again.")

    def read(self) -> Array:
        array = self._read()
        may_be_zero = bool(self.file.may_be_zero and self.file.may_be_zero.search(self.name))
        if has_hole(self.name, array, may_be_zero=may_be_zero):
            raise DamagedTensorError(
                f"{self.file.label} has a stretch of zeros in {self.name}, as an unfinished download has. "
                "Download or copy it again."
            )
        return self._decoded(array)

    def read_bytes(self, count: int) -> Array:
        data = np.empty(count, np.uint8)
        self._fill(data.data)
        return data

    def _decoded(self, stored: Array) -> Array:
        return widened_fp8(stored, np.float16) if self.dtype.startswith("F8") else stored

    def _read(self) -> Array:
        """The values in the type that the file has them in."""
        # Integers pass only as scalars, which is how some trainers store a LoRA's alpha.
        is_float = self.dtype.startswith(("F", "BF"))
        if self.dtype not in DTYPES or (not is_float and math.prod(self.shape) > 1):
            raise self.file.unreadable(f"it stores {self.name} as {self.dtype}")
        if math.prod(filter(None, self.shape)) > (self.span or self.file.size):
            raise self.file.damaged(f"{self.name} has more elements than are stored")
        flat = self.read_bytes(self.span * DTYPES[self.dtype].itemsize).view(DTYPES[self.dtype])
        if self.strides is None or not flat.size:
            return flat.reshape(self.shape)
        strides = [s * flat.itemsize * (size > 1) for size, s in zip(self.shape, self.strides, strict=True)]
        return np.asarray(np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), strides=strides), order="C")

    def _fill(self, buffer: memoryview) -> None:
        # A handle of its own makes each read safe across threads and processes on every system.
        with reporting_file_errors(), self.file.path.open("rb") as handle:
            if self.member is None:
                handle.seek(self.offset)
                count = handle.readinto(buffer)
            else:
                try:
                    with zipfile.ZipFile(handle) as archive, archive.open(self.member) as member:
                        member.seek(self.offset)
                        count = member.readinto(buffer)  # type: ignore[attr-defined]
                except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
                    raise self.file.damaged(str(error)) from None
            # After the read, so that an edit during it counts too.
            self._require_unchanged(handle)
        if count != len(buffer):
            raise self.file.truncated()


@dataclass(frozen=True)
class Header:
    """What a file lists, before any scale is joined to its weight."""

    extents: dict[str, Extent]
    metadata: dict[str, str] = field(default_factory=dict)


def require_apart(file: WeightsFile, spans: list[tuple[int, int, str]]) -> None:
    """Refuse tensors that overlap or pass the file's end. Each span is a start, an end and a name."""
    reached = 0
    for begin, end, name in sorted(spans):
        if begin < min(reached, end):
            raise file.damaged(f"{name} overlaps another tensor")
        reached = max(reached, end)
    if reached > file.size:
        raise file.truncated(reached)


def widened_fp8(stored: Array, dtype: type[np.floating[Any]]) -> Array:
    """Looks each byte up, which is several times as fast as a cast."""
    table = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(dtype)
    codes, result = stored.reshape(-1).view(np.uint8), np.empty(stored.size, dtype)
    for start in range(0, len(codes), DECODED_AT_ONCE):
        part = slice(start, start + DECODED_AT_ONCE)
        table.take(codes[part], out=result[part], mode="clip")
    return result.reshape(stored.shape)


def are_counts(values: object) -> bool:
    """Whether this can be a shape, strides or a pair of offsets."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= MAX_RANK
        and all(type(value) is int and 0 <= value < 2**48 for value in values)
    )
