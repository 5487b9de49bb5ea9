"""Tensors where they lie in a file."""

import math
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from os import fstat
from pathlib import Path
from typing import Any, BinaryIO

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

    def truncated(self, needed: int | None = None) -> SourceError:
        sizes = f": it has {self.size:,} of at least {needed:,} bytes" if needed else ""
        return SourceError(f"{self.label} is truncated{sizes}. Download or copy it again.")


@dataclass(frozen=True)
class Contents:
    """What a weights file holds.

    `metadata` is the text in a safetensors header, or beside a pickle's tensors.
    """

    label: str
    tensors: Tensors
    metadata: dict[str, str] = field(default_factory=dict)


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

    def stored(self) -> StoredTensor:
        is_plain = self.dtype in ("F32", "F16") and self.strides is None and self.span > 0
        is_aligned = is_plain and self.offset % DTYPES[self.dtype].itemsize == 0
        return StoredTensor(self.shape, self.read, self._map if is_aligned else None)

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
        return array

    def _read(self) -> Array:
        # Integers pass only as scalars, which is how some trainers store a LoRA's alpha.
        is_float = self.dtype.startswith(("F", "BF"))
        if self.dtype not in DTYPES or (not is_float and math.prod(self.shape) > 1):
            raise SourceError(
                f"{self.file.label} stores {self.name} as {self.dtype}. Quantized checkpoints cannot be "
                "converted: use the fp32, fp16 or bf16 file."
            )
        if math.prod(filter(None, self.shape)) > (self.span or self.file.size):
            raise self.file.damaged(f"{self.name} has more elements than are stored")
        flat = np.empty(self.span, DTYPES[self.dtype])
        self._fill(flat.view(np.uint8).data)
        if self.dtype.startswith("F8"):
            flat = flat.astype(np.float16)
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


def are_counts(values: object) -> bool:
    """Whether this can be a shape, strides or a pair of offsets."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= MAX_RANK
        and all(type(value) is int and 0 <= value < 2**48 for value in values)
    )
