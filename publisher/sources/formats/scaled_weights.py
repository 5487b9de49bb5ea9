"""Scaled fp8: weights in fp8, each beside a tensor that it must be multiplied by.

ComfyUI's older files call that `scale_weight`, and are marked by a tensor `scaled_fp8`. Its newer ones and
Black Forest Labs' call it `weight_scale`, and name each layer's format in the metadata or in a tensor.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from publisher.arrays import Array
from publisher.sources.formats.tensors import Extent, Header, WeightsFile, widened_fp8

_SCALE = re.compile(r"(.+)\.(?:scale_weight|weight_scale|weight_scale_inv)")
_MARKER = re.compile(r"(.+\.)?scaled_fp8")
_LAYER_FORMAT = ".comfy_quant"
# The scales of inputs serve only a product that is itself in fp8.
_NOT_NEEDED = (".scale_input", ".input_scale", _LAYER_FORMAT)
_OTHER_METHODS = {
    r"\.weight_scale_2$": "NVFP4",
    r"\.(absmax|quant_map|quant_state\..+|SCB)$": "bitsandbytes (NF4 or int8)",
    r"\.(wscales|smooth_factor)$": "SVDQuant (Nunchaku)",
    r"\.(qweight|qzeros|weight_packed)$": "packed integers (GPTQ, AWQ and the like)",
    r"\.weight\._(data|scale)\b": "optimum-quanto",
    r"_qdata$": "torchao",
    r"\.(pre_quant_scale|(weight_)?zero_point|svd_up)$": "a method that needs more than a scale",
}
_LONGEST_FORMAT = 4096
_MOST_ROWS = 2**24


@dataclass(frozen=True, kw_only=True)
class _ScaledExtent(Extent):
    """`grid` is the rows and columns of `scale`, each value of which is for one block of the weight.

    `weight` may be only some of the rows, and `scale_rows` has the row of `scale` for each of them.
    """

    weight: Extent
    scale: Extent
    grid: tuple[int, int]
    scale_rows: Array

    @property
    def quantization(self) -> str | None:
        return self.weight.quantization and f"scaled {self.weight.quantization}"

    @property
    def row_size(self) -> int | None:
        return self.weight.row_size

    def rows(self, start: int, stop: int) -> Self:
        part = self.weight.rows(start, stop)
        return replace(self, shape=part.shape, weight=part, scale_rows=self.scale_rows[start:stop])

    @property
    def _is_mappable(self) -> bool:
        return False

    def _read(self) -> Array:
        return self.weight._read()

    def _decoded(self, stored: Array) -> Array:
        scale = self.scale.read().astype(np.float32).reshape(self.grid)
        if not np.isfinite(scale).all() or (not scale.any() and stored.view(np.uint8).any()):
            raise self.file.damaged(f"{self.scale.name} is zero or not a number")
        is_fp8 = self.dtype.startswith("F8")
        values = (
            widened_fp8(stored, np.float32) if is_fp8 else self.weight._decoded(stored).astype(np.float32)
        )
        blocks = values.reshape(self.shape[0], self.grid[1], -1)
        blocks *= scale[self.scale_rows, :, None]
        return values


def with_scales_applied(file: WeightsFile, header: Header) -> dict[str, Extent]:
    """The file's tensors without scales and markers. Each weight that had a scale is read times it."""
    for pattern, method in _OTHER_METHODS.items():
        if name := next(filter(re.compile(pattern).search, header.extents), None):
            raise file.unreadable(f"{name} belongs to {method}")
    declared = list(_layers_in_fp8(file, header))
    extents = {
        name: extent
        for name, extent in header.extents.items()
        if not (name.endswith(_NOT_NEEDED) or _MARKER.fullmatch(name) or _SCALE.fullmatch(name))
    }
    scaled = set()
    for match in filter(None, map(_SCALE.fullmatch, header.extents)):
        layer, name = match[1], f"{match[1]}.weight"
        if name not in extents or layer in scaled:
            raise file.damaged(f"the scale {match[0]} has no weight of its own")
        extents[name] = _scaled(extents[name], header.extents[match[0]])
        scaled.add(layer)
    _require_every_scale(file, header, declared, scaled)
    return extents


def _require_every_scale(file: WeightsFile, header: Header, declared: list[str], scaled: set[str]) -> None:
    """A weight without its scale is wrong by a factor of hundreds."""
    in_fp8 = {
        name.removesuffix(".weight")
        for name, extent in header.extents.items()
        if name.endswith(".weight") and extent.dtype.startswith("F8")
    }
    unscaled = in_fp8 - scaled
    # The metadata may leave out the prefix that the tensors have.
    endings = tuple(f".{layer}" for layer in declared)
    for name in header.extents:
        layer, _, part = name.rpartition(".")
        if layer in unscaled and (name.endswith(_NOT_NEEDED) or f".{layer}".endswith(endings)):
            raise file.damaged(f"{layer} is in scaled fp8, and its scale is missing")
        if layer in in_fp8 and "scale" in part and not (name.endswith(_NOT_NEEDED) or _SCALE.fullmatch(name)):
            raise file.unreadable(f"{name} is a scale of an unknown kind")
        if marker := _MARKER.fullmatch(name):
            marked = {each for each in in_fp8 if each.startswith(marker[1] or "")}
            if marked and marked <= unscaled:
                raise file.damaged("it is marked as scaled fp8, and its scales are missing")


def _layers_in_fp8(file: WeightsFile, header: Header) -> Iterator[str]:
    """The layers whose format the file states. Any format but plain fp8 is refused."""
    try:
        stated = json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        formats: dict[str, Any] = dict(stated)
        for name, extent in header.extents.items():
            if name.endswith(_LAYER_FORMAT):
                text = extent.read_bytes(min(extent.span, _LONGEST_FORMAT)).tobytes()
                formats[name.removesuffix(_LAYER_FORMAT)] = json.loads(text)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise file.damaged("its description of the quantized layers is malformed") from None
    for layer, entry in formats.items():
        settings = entry if isinstance(entry, dict) else {"format": entry}
        # A tool that merges or widens a file copies its metadata, which then describes nothing.
        weight = header.extents.get(f"{layer}.weight")
        if weight and weight.dtype in ("F32", "F16", "BF16"):
            continue
        if not str(settings.get("format")).startswith("float8_"):
            raise file.unreadable(f"{layer} is in {settings.get('format')}")
        if settings.get("convrot"):
            raise file.unreadable(f"{layer} is rotated (ConvRot)")
        yield layer


def _scaled(weight: Extent, scale: Extent) -> Extent:
    for extent in (weight, scale):
        if extent.dtype.startswith(("I", "U", "F4", "F8_E8")):
            raise weight.file.unreadable(f"it stores {extent.name} as {extent.dtype}")
    grid = _grid(weight.shape, scale.shape)
    if grid is None:
        raise weight.file.unreadable(
            f"{scale.name} is {list(scale.shape)}, which does not divide a weight of {list(weight.shape)}"
        )
    return _ScaledExtent(
        weight.file,
        weight.name,
        weight.dtype,
        weight.shape,
        weight.offset,
        weight=weight,
        scale=scale,
        grid=grid,
        scale_rows=np.arange(weight.shape[0]) // (weight.shape[0] // grid[0]),
    )


def _grid(weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, int] | None:
    """A scale is for the whole weight, for each row, or for blocks whose sides are powers of two."""
    if not weight or weight[0] > _MOST_ROWS or 0 in (*weight, *scale) or math.prod(scale[2:]) > 1:
        return None
    rows, columns = (*scale, 1, 1)[:2]
    if len(scale) == 1 and rows not in (1, weight[0]):
        return None
    for count, size in ((rows, weight[0]), (columns, math.prod(weight[1:]))):
        if count > 1 and (size % count or (size // count).bit_count() != 1):
            return None
    return rows, columns
