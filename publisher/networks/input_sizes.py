"""The sizes that graphs' inputs have in common: numbers where the variant fixes them, and else symbols."""

from typing import Any

import torch

from publisher.errors import BuildError
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.template import GraphSpec


def batch_size(spec: GraphSpec, sizes: RunTimeSizes, rows_per_picture: int = 1) -> Any:
    return spec.batch * rows_per_picture if spec.batch else sizes.named("batch_size")


def prompt_length(spec: GraphSpec, sizes: RunTimeSizes, most: int | None = None) -> Any:
    """A prompt has at least a start and an end."""
    return spec.geometry.prompt_length if spec.batch else sizes.named("sequence_length", 2, most)


def long_prompt_length(spec: GraphSpec, sizes: RunTimeSizes, before: int = 0) -> Any:
    """The tokens of T5 or Qwen3, with `before` more from another text encoder."""
    return before + spec.geometry.long_prompt_length if spec.batch else sizes.named("sequence_length", 2)


def picture_sides(
    spec: GraphSpec, sizes: RunTimeSizes, prefix: str = "", multiple_of: int = 1
) -> tuple[Any, Any]:
    """The height and the width in pixels."""
    if spec.size:
        return spec.size[1], spec.size[0]
    height, width = (sizes.named(prefix + side, multiple_of=multiple_of) for side in ("height", "width"))
    return height, width


def latent_sides(
    spec: GraphSpec, sizes: RunTimeSizes, prefix: str = "", multiple_of: int = 1
) -> tuple[Any, Any]:
    """The height and the width in latents."""
    height, width = picture_sides(spec, sizes, prefix, multiple_of)
    scale = spec.geometry.pixels_per_latent
    if spec.size and (height % (step := scale * multiple_of) or width % step) and multiple_of > 1:
        raise BuildError(f"`size` is {width}x{height}, and this model takes multiples of {step}.")
    return (height // scale, width // scale) if spec.size else (height, width)


def places(count: Any) -> torch.Tensor:
    """0, 1, ... up to a size, in int32. Many GPUs have no arithmetic in int64."""
    return torch.arange(count, dtype=torch.int32)
