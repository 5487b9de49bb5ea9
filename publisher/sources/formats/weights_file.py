"""Opening a weights file by its content, since names and suffixes are often wrong."""

import math
import re

from publisher.errors import SourceError
from publisher.sources.formats import gguf_file, torch_file
from publisher.sources.formats.scaled_weights import with_scales_applied
from publisher.sources.formats.tensors import (
    DTYPES,
    MAX_HEADER_SIZE,
    Contents,
    Extent,
    Header,
    WeightsFile,
    are_counts,
    require_apart,
)
from publisher.sources.locations.hashes import state_of
from publisher.sources.locations.places import Place, parse_json
from publisher.units import format_size

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone",
    b"<": "a web page, not a checkpoint. The download probably needed a login or a direct link",
    b"{": "JSON text, not a checkpoint. If it was downloaded, it holds the server's refusal",
    b"\x08": "not a checkpoint. If it is an ONNX graph, name its pipeline's folder",
}


def read_weights(place: Place, may_be_zero: re.Pattern[str] | None = None) -> Contents:
    """Reads the names and shapes; no weight's data. A quantized file gives those of the plain one.

    `may_be_zero` matches the weights that may be all zeros.
    """
    path = place.fetch()
    file = WeightsFile(path, str(place), state_of(path.stat()), may_be_zero)
    header = _read_header(file)
    extents = with_scales_applied(file, header)
    kinds = sorted({extent.quantization for extent in extents.values() if extent.quantization})
    note = f"{place.path.name} is itself quantized ({', '.join(kinds)}), and no variant regains what it lost."
    tensors = {name: extent.stored() for name, extent in extents.items()}
    return Contents(file.label, tensors, header.metadata, (note,) if kinds else ())


def _read_header(file: WeightsFile) -> Header:
    with file.path.open("rb") as handle:
        start = handle.read(64)
    if start.startswith(gguf_file.MAGIC):
        return gguf_file.read_gguf(file)
    if start.startswith(torch_file.ZIP_MAGIC):
        return torch_file.read_zip(file)
    if torch_file.LEGACY_MAGIC in start[:24]:
        return torch_file.read_legacy(file)
    if start[8:].lstrip().startswith(b"{") and start[6:8] == b"\0\0":
        return _read_safetensors(file, int.from_bytes(start[:8], "little"))
    if not start:
        raise SourceError(f"{file.label} is empty. Download or copy it again.")
    if not start.strip(b"\0"):
        raise SourceError(
            f"{file.label} starts with a stretch of zeros, as an unfinished download does. Download it again."
        )
    kinds = (kind for magic, kind in _IMPOSTORS.items() if start.lstrip().startswith(magic))
    raise SourceError(
        f"{file.label} is {next(kinds, 'not a checkpoint: not safetensors, GGUF or a PyTorch file')}."
    )


def _read_safetensors(file: WeightsFile, header_size: int) -> Header:
    if header_size > MAX_HEADER_SIZE:
        raise SourceError(f"{file.label} has a header past the limit of {format_size(MAX_HEADER_SIZE)}.")
    data_start = 8 + header_size
    if data_start > file.size:
        raise file.truncated(data_start)
    with file.path.open("rb") as handle:
        handle.seek(8)
        header = parse_json(handle.read(header_size), f"The header of {file.label}")
    metadata = header.pop("__metadata__", None)

    extents, spans = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if (
                are_counts(shape) and are_counts([begin, end]) and begin <= end
            ):
                if dtype in DTYPES and end - begin != math.prod(shape) * DTYPES[dtype].itemsize:
                    raise file.damaged(f"the size of {name} does not match its shape")
                extents[name] = Extent(file, name, dtype, tuple(shape), data_start + begin)
                spans.append((data_start + begin, data_start + end, name))
            case _:
                raise file.damaged(f"the header's entry for {name} is malformed")
    require_apart(file, spans)
    texts = metadata.items() if isinstance(metadata, dict) else ()
    return Header(extents, {key: text for key, text in texts if isinstance(text, str)})
