"""Opening a weights file by its content, since names and suffixes are often wrong."""

import math
import re

from publisher.errors import SourceError
from publisher.sources.formats import torch_file
from publisher.sources.formats.tensors import (
    DTYPES,
    MAX_HEADER_SIZE,
    Contents,
    Extent,
    WeightsFile,
    are_counts,
)
from publisher.sources.locations.hashes import state_of
from publisher.sources.locations.places import Place, parse_json
from publisher.units import format_size

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone",
    b"<": "a web page, not a checkpoint. The download probably needed a login or a direct link",
    b"{": "JSON text, not a checkpoint. If it was downloaded, it holds the server's refusal",
    b"GGUF": "a quantized GGUF file. Use the .safetensors or .ckpt that it was made from",
    b"\x08": "not a checkpoint. If it is an ONNX graph, name its pipeline's folder",
}


def read_weights(place: Place, may_be_zero: re.Pattern[str] | None = None) -> Contents:
    """Reads the names and shapes; no tensor's data.

    `may_be_zero` matches the weights that may be all zeros.
    """
    path = place.fetch()
    file = WeightsFile(path, str(place), state_of(path.stat()), may_be_zero)
    with path.open("rb") as handle:
        start = handle.read(64)
    if start.startswith(torch_file.ZIP_MAGIC):
        return torch_file.read_zip(file)
    if torch_file.LEGACY_MAGIC in start[:24]:
        return torch_file.read_legacy(file)
    if start[8:].lstrip().startswith(b"{") and start[6:8] == b"\0\0":
        return _read_safetensors(file, int.from_bytes(start[:8], "little"))
    if not start:
        raise SourceError(f"{place} is empty. Download or copy it again.")
    if not start.strip(b"\0"):
        raise SourceError(
            f"{place} starts with a stretch of zeros, as an unfinished download does. Download it again."
        )
    kinds = (kind for magic, kind in _IMPOSTORS.items() if start.lstrip().startswith(magic))
    raise SourceError(
        f"{place} is {next(kinds, 'not a checkpoint: neither safetensors nor a PyTorch file')}."
    )


def _read_safetensors(file: WeightsFile, header_size: int) -> Contents:
    if header_size > MAX_HEADER_SIZE:
        raise SourceError(f"{file.label} has a header past the limit of {format_size(MAX_HEADER_SIZE)}.")
    data_start = 8 + header_size
    if data_start > file.size:
        raise file.truncated(data_start)
    with file.path.open("rb") as handle:
        handle.seek(8)
        header = parse_json(handle.read(header_size), f"The header of {file.label}")
    metadata = header.pop("__metadata__", None)

    tensors, spans = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if (
                are_counts(shape) and are_counts([begin, end]) and begin <= end
            ):
                if dtype in DTYPES and end - begin != math.prod(shape) * DTYPES[dtype].itemsize:
                    raise file.damaged(f"the size of {name} does not match its shape")
                tensors[name] = Extent(file, name, dtype, tuple(shape), data_start + begin).stored()
                spans.append((begin, end, name))
            case _:
                raise file.damaged(f"the header's entry for {name} is malformed")
    reached = 0
    for begin, end, name in sorted(spans):
        if begin < min(reached, end):
            raise file.damaged(f"{name} overlaps another tensor")
        reached = max(reached, end)
    if data_start + reached > file.size:
        raise file.truncated(data_start + reached)
    texts = metadata.items() if isinstance(metadata, dict) else ()
    return Contents(file.label, tensors, {key: text for key, text in texts if isinstance(text, str)})
