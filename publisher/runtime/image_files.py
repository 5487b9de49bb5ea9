"""Pictures in and out: reading photographs and masks, and PNGs that say how they were made."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin

from publisher.errors import PublisherError


def _read(path: Path, background: str) -> Image.Image:
    """As a viewer shows it: upright, in 8 bits, and with `background` behind what is transparent."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):
                # Pillow would clip 16-bit greys to white.
                picture = picture.convert("I").point(lambda value: value * (1 / 257))
            picture = picture.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PublisherError(f"Cannot read {path} as a picture: {error}") from error
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert("RGB")


def read_picture(path: Path) -> Image.Image:
    return _read(path, "white")


def read_control_picture(path: Path) -> Image.Image:
    """What is transparent is black, which to a ControlNet means no edge and no limb."""
    return _read(path, "black")


def read_mask(path: Path) -> Image.Image:
    mask = _read(path, "black").convert("L")
    if not any(mask.histogram()[128:]):
        raise PublisherError(f"The mask {path} has no white in it. Paint white what is to be redrawn.")
    return mask


def picture_of(pixels: NDArray[Any]) -> Image.Image:
    """From rows of RGB values in [0, 1]."""
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


def keep_unmasked(
    drawn: Image.Image, original: Image.Image, mask: Image.Image, size: tuple[int, int]
) -> Image.Image:
    """The original's own pixels where the mask is black.

    A pipeline sends those through the VAE, which alters them.
    """
    drawn, original = (picture.resize(size, Image.Resampling.LANCZOS) for picture in (drawn, original))
    return Image.composite(drawn, original, mask.resize(size, Image.Resampling.NEAREST))


def is_generated(path: Path) -> bool:
    """Whether `save_png` wrote the file, or it is empty, as a temporary file that was made for this is."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            # Editors that keep text chunks add chunks of their own, such as a gamma or a resolution.
            texts = dict(picture.text)  # type: ignore[attr-defined]
            return {"model", "task", "seed"} <= texts.keys() and picture.info.keys() == texts.keys()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return path.stat().st_size == 0


def save_png(picture: Image.Image, path: Path, record: Mapping[str, object]) -> None:
    """`record` becomes text chunks. A failure leaves any earlier file as it was."""
    chunks = PngImagePlugin.PngInfo()
    for key, value in record.items():
        if value is not None:
            chunks.add_text(key, str(value))
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        picture.save(partial, "PNG", pnginfo=chunks)
        with suppress(OSError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
