"""The sizes that a pipeline draws at."""

import math
from typing import Any

from PIL import Image

from publisher import events
from publisher.errors import PublisherError
from publisher.networks.transformer_fields import TransformerFields
from publisher.recipe.spec import Sampling
from publisher.runtime.pipeline_parts import denoiser_of, matches_flow

# A photograph with more than this many times the model's own area is scaled down to that area.
_LARGEST_AREA = 4
_UNET_MULTIPLE = 8


def native_size(pipeline: Any) -> tuple[int, int]:
    if size := getattr(pipeline, "sampling", Sampling()).size:
        return size
    # Of the transformers' configs only Stable Diffusion 3's has a size. The others draw 128 latents a side.
    latent = denoiser_of(pipeline).config.get("sample_size", 128) or 64
    height, width = (latent, latent) if isinstance(latent, int) else latent
    return width * pipeline.vae_scale_factor, height * pipeline.vae_scale_factor


def side_multiple(pipeline: Any) -> int:
    """The pixels of which each side of a picture is a multiple."""
    if matches_flow(pipeline):
        return int(pipeline.vae_scale_factor * TransformerFields.latents_per_token)
    return _UNET_MULTIPLE


def size_for(image: Image.Image, native: tuple[int, int], multiple: int = _UNET_MULTIPLE) -> tuple[int, int]:
    """The image's own size in multiples of `multiple`, or less where a camera made it."""
    ratio = math.prod(image.size) / math.prod(native)
    scale = ratio**-0.5 if ratio > _LARGEST_AREA else 1
    width, height = (max(multiple, int(side * scale) // multiple * multiple) for side in image.size)
    if scale < 1:
        events.notice(
            f"The image is scaled down to {width}x{height}, near the model's own size; --size overrides."
        )
    elif (width, height) != image.size:
        events.notice(
            f"The image is resized to {width}x{height}: each side must be a multiple of {multiple}."
        )
    return width, height


def require_drawable(pipeline: Any, width: int | None, height: int | None) -> None:
    """Raise for a size that a transformer's pipeline would change, or fail on after encoding the prompt."""
    multiple, tokens = side_multiple(pipeline), denoiser_of(pipeline).most_tokens_a_side
    for name, side in (("width", width), ("height", height)):
        if side and side % multiple:
            nearest = max(multiple, round(side / multiple) * multiple)
            raise PublisherError(
                f"This model draws sizes that are multiples of {multiple}, and the {name} is {side}. "
                f"Try {nearest}."
            )
        if side and tokens and side > tokens * multiple:
            raise PublisherError(
                f"This model draws at most {tokens * multiple} pixels a side, and the {name} is {side}."
            )
