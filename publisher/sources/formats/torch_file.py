"""The files that `torch.save` writes (.ckpt, .pt, .bin), read without torch and a tensor at a time."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from publisher.errors import SourceError
from publisher.sources.formats import inert_pickle
from publisher.sources.formats.inert_pickle import Global, Persistent, PickledCall
from publisher.sources.formats.tensors import (
    DTYPES,
    MAX_HEADER_SIZE,
    Extent,
    Header,
    WeightsFile,
    are_counts,
)
from publisher.units import format_size

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_DTYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
}
# Where trainers put the weights, beside optimizer states and settings.
_WRAPPERS = ("state_dict", "model", "module")
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True)
class _Storage:
    offset: int
    size: int
    compressed_member: str | None = None


@contextmanager
def _parsing(file: WeightsFile) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, RuntimeError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise file.damaged(str(error)[:200]) from None


def read_zip(file: WeightsFile) -> Header:
    with _parsing(file), file.path.open("rb") as handle:
        if not zipfile.is_zipfile(handle):
            raise file.truncated()
        archive = zipfile.ZipFile(handle)
        index = next((i for i in archive.infolist() if i.filename.rpartition("/")[2] == "data.pkl"), None)
        if index is None:
            raise SourceError(
                f"{file.label} is a zip archive, not a checkpoint. Unpack it and name the model."
            )
        if index.file_size > MAX_HEADER_SIZE:
            raise SourceError(f"{file.label} has an index past the limit of {format_size(MAX_HEADER_SIZE)}.")
        root = index.filename.removesuffix("data.pkl")
        storages = {}
        for info in archive.infolist():
            if info.header_offset < 0 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"the entry {info.filename} is malformed")
            if not info.filename.startswith(f"{root}data/"):
                continue
            if info.compress_type == zipfile.ZIP_STORED:
                handle.seek(info.header_offset)
                magic, name_size, extra_size = _LOCAL_HEADER.unpack(handle.read(_LOCAL_HEADER.size))
                storage = _Storage(handle.tell() + name_size + extra_size, info.file_size)
                if magic != ZIP_MAGIC or storage.offset + storage.size > file.size:
                    raise ValueError(f"{info.filename} is not where the archive's index says")
            else:
                storage = _Storage(0, info.file_size, info.filename)
            storages[info.filename.removeprefix(f"{root}data/")] = storage
        with archive.open(index) as member:
            pickled = io.BytesIO(member.read(index.file_size))
        return _header(file, inert_pickle.load(pickled, []), storages)


def read_legacy(file: WeightsFile) -> Header:
    """The format before torch 1.6: five pickles, then each storage after its number of elements."""
    with _parsing(file), file.path.open("rb") as handle:
        head = io.BytesIO(handle.read(MAX_HEADER_SIZE))
        references: list[Persistent] = []
        *_, root, keys = (inert_pickle.load(head, references) for _ in range(5))
        item_sizes = dict(_item_sizes(references))
        position, storages = head.tell(), {}
        for key in keys if isinstance(keys, list) else ():
            if not isinstance(key, str) or key not in item_sizes:
                raise ValueError("it lists data that no tensor uses")
            handle.seek(position)
            storages[key] = _Storage(position + 8, int.from_bytes(handle.read(8), "little") * item_sizes[key])
            position += 8 + storages[key].size
            if position > file.size:
                raise file.truncated(position)
        return _header(file, root, storages)


def _item_sizes(references: list[Persistent]) -> Iterator[tuple[str, int]]:
    for reference in references:
        match reference.id:
            case ["storage", Global(kind), str(key), *_] if kind in _DTYPES:
                yield key, DTYPES[_DTYPES[kind]].itemsize


def _items(value: Any) -> dict[str, Any]:
    return value.items if isinstance(value, PickledCall) else value if isinstance(value, dict) else {}


def _header(file: WeightsFile, root: Any, storages: Mapping[str, _Storage]) -> Header:
    """Merge tools leave weights both beside and inside `state_dict`; loaders take the inner ones."""
    levels = [_items(root)]
    # A textual inversion keeps its token as `name`, and its vectors one level down or as the whole file.
    metadata = {name: value for name, value in levels[0].items() if isinstance(value, str)}
    if bare := _extent(file, "emb_params", root, storages):
        return Header({bare.name: bare})
    if vectors := _items(levels[0].get("string_to_param")):
        levels = [
            {
                f"string_to_param.{key}": value
                for key, value in _items(vectors.get("_parameters", vectors)).items()
            }
        ]
    while len(levels) < 4 and (
        inner := next(filter(None, map(_items, map(levels[-1].get, _WRAPPERS))), None)
    ):
        levels.append(inner)
    for level in reversed(levels):
        extents = (_extent(file, name, value, storages) for name, value in level.items())
        if named := {extent.name: extent for extent in extents if extent}:
            return Header(named, metadata)
    raise SourceError(
        f"{file.label} holds no named tensors. If it is a pickled model, save that model's state_dict()."
    )


def _extent(file: WeightsFile, name: str, value: Any, storages: Mapping[str, _Storage]) -> Extent | None:
    match value:
        case PickledCall(Global(function), [tensor, *_]) if function.startswith(
            "torch._utils._rebuild_parameter"
        ):
            value = tensor
    match value:
        case PickledCall(
            Global(function),
            [Persistent(["storage", Global(kind), str(key), *_]), offset, shape, strides, *_] as arguments,
        ) if function.startswith("torch._utils._rebuild_tensor"):
            # Types newer than storage classes come as a later argument.
            kind = next((item.name for item in arguments[4:8] if isinstance(item, Global)), kind)
        case _:
            return None
    if not all(map(are_counts, ([offset], shape, strides))) or len(shape) != len(strides):
        raise ValueError(f"the shape of {name} is malformed")
    if key not in storages:
        raise ValueError(f"the data of {name} is missing")
    storage, dtype = storages[key], _DTYPES.get(kind, kind)
    item_size = DTYPES[dtype].itemsize if dtype in DTYPES else 0
    start = storage.offset + offset * item_size
    extent = Extent(file, name, dtype, tuple(shape), start, tuple(strides), storage.compressed_member)
    if extent.span and (offset + extent.span) * item_size > storage.size:
        raise ValueError(f"{name} reaches past its data")
    return extent
