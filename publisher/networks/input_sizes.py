"""The sizes that graphs' inputs have in common: numbers where the variant fixes them, and else symbols."""

from typing import Any

from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.template import GraphSpec


def batch_size(spec: GraphSpec, sizes: RunTimeSizes, rows_per_picture: int = 1) -> Any:
    return spec.batch * rows_per_picture if spec.batch else sizes.named("batch_size")


def prompt_length(spec: GraphSpec, sizes: RunTimeSizes, most: int | None = None) -> Any:
    """A prompt has at least a start and an end."""
    return spec.geometry.prompt_length if spec.batch else sizes.named("sequence_length", 2, most)


def picture_sides(spec: GraphSpec, sizes: RunTimeSizes, prefix: str = "") -> tuple[Any, Any]:
    """The height and the width in pixels."""
    if spec.size:
        return spec.size[1], spec.size[0]
    return sizes.named(f"{prefix}height"), sizes.named(f"{prefix}width")


def latent_sides(spec: GraphSpec, sizes: RunTimeSizes, prefix: str = "") -> tuple[Any, Any]:
    """The height and the width in latents."""
    height, width = picture_sides(spec, sizes, prefix)
    scale = spec.geometry.pixels_per_latent
    return (height // scale, width // scale) if spec.size else (height, width)
