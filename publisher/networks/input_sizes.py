"""The sizes that graphs' inputs have in common: numbers where the variant fixes them, and else symbols."""

from typing import Any

import torch

from publisher.errors import BuildError
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.targets.target import LARGEST_FREE_SIDE
from publisher.template import GraphSpec


def batch_size(spec: GraphSpec, sizes: RunTimeSizes, rows_per_picture: int = 1) -> Any:
    if spec.batch:
        return spec.batch * rows_per_picture
    return sizes.named("batch_size", planned=rows_per_picture)


def prompt_length(spec: GraphSpec, sizes: RunTimeSizes, most: int | None = None) -> Any:
    """A prompt has at least a start and an end."""
    length = spec.geometry.prompt_length
    return length if spec.batch else sizes.named("sequence_length", 2, most, planned=length)


def long_prompt_length(spec: GraphSpec, sizes: RunTimeSizes, before: int = 0) -> Any:
    """The tokens of T5 or Qwen3, with `before` more from another text encoder."""
    length = before + spec.geometry.long_prompt_length
    return length if spec.batch else sizes.named("sequence_length", 2, planned=length)


def _free_sides(sizes: RunTimeSizes, prefix: str, multiple_of: int, planned: int) -> tuple[Any, Any]:
    height, width = (
        sizes.named(prefix + side, multiple_of=multiple_of, planned=planned) for side in ("height", "width")
    )
    return height, width


def picture_sides(
    spec: GraphSpec, sizes: RunTimeSizes, prefix: str = "", multiple_of: int = 1
) -> tuple[Any, Any]:
    """The height and the width in pixels."""
    return spec.size[::-1] if spec.size else _free_sides(sizes, prefix, multiple_of, LARGEST_FREE_SIDE)


def latent_sides(
    spec: GraphSpec, sizes: RunTimeSizes, prefix: str = "", multiple_of: int = 1
) -> tuple[Any, Any]:
    """The height and the width in latents."""
    scale = spec.geometry.pixels_per_latent
    if not spec.size:
        return _free_sides(sizes, prefix, multiple_of, LARGEST_FREE_SIDE // scale)
    (width, height), step = spec.size, scale * multiple_of
    if (height % step or width % step) and multiple_of > 1:
        raise BuildError(f"`size` is {width}x{height}, and this model takes multiples of {step}.")
    return height // scale, width // scale


def free_tokens(spec: GraphSpec, sizes: RunTimeSizes, name: str, latents_per_token: int) -> Any:
    """The tokens of a picture of any size. Each is a square of latents with this side."""
    side = LARGEST_FREE_SIDE // (spec.geometry.pixels_per_latent * latents_per_token)
    return sizes.named(name, planned=side**2)


def places(count: Any) -> torch.Tensor:
    """0, 1, ... up to a size, in int32. Many GPUs have no arithmetic in int64."""
    return torch.arange(count, dtype=torch.int32)
