"""One request for pictures, turned into calls of diffusers' pipelines."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from PIL import Image

from publisher import events
from publisher.errors import PublisherError
from publisher.families.known import PIPELINES
from publisher.recipe.spec import Sampling
from publisher.runtime.pipeline_parts import denoiser_of
from publisher.runtime.pipelines import own_arguments
from publisher.runtime.scheduling import trial_run

# A photograph with more than this many times the model's own area is scaled down to that area.
_LARGEST_AREA = 4


@dataclass(frozen=True)
class Control:
    """A ControlNet, by its name in the recipe, with the picture that steers it and how strongly it does."""

    name: str
    image: Image.Image
    scale: float = 1.0


@dataclass(frozen=True)
class Request:
    """One picture for each seed.

    What is None takes the model's own setting, or else the pipeline's default.
    """

    prompt: str
    seeds: tuple[int, ...]
    negative_prompt: str | None = None
    size: tuple[int, int] | None = None
    steps: int | None = None
    guidance: float | None = None
    image: Image.Image | None = None
    mask: Image.Image | None = None
    strength: float | None = None
    image_guidance: float | None = None
    controls: tuple[Control, ...] = ()

    def generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self.seeds]


def native_size(pipeline: Any) -> tuple[int, int]:
    if size := getattr(pipeline, "sampling", Sampling()).size:
        return size
    latent = denoiser_of(pipeline).config.sample_size or 64
    height, width = (latent, latent) if isinstance(latent, int) else latent
    return width * pipeline.vae_scale_factor, height * pipeline.vae_scale_factor


def size_for(image: Image.Image, native: tuple[int, int]) -> tuple[int, int]:
    """The image's own size in multiples of 8, or less where a camera made it."""
    ratio = math.prod(image.size) / math.prod(native)
    scale = ratio**-0.5 if ratio > _LARGEST_AREA else 1
    width, height = (max(8, int(side * scale) // 8 * 8) for side in image.size)
    if scale < 1:
        events.notice(
            f"The image is scaled down to {width}x{height}, near the model's own size; --size overrides."
        )
    return width, height


def _defaults(pipeline: Any) -> dict[str, Any]:
    """The default of each argument of its call. A ControlNet pipeline gets the plain one's."""
    name = type(pipeline).__name__
    plain = (each.by_task[task] for each in PIPELINES for task, own in each.controlled.items() if own == name)
    calls = (pipeline.__call__, *(getattr(diffusers, each).__call__ for each in plain))
    own, *others = (
        {key: each.default for key, each in inspect.signature(call).parameters.items()} for call in calls
    )
    return {key: (others or [own])[0].get(key, default) for key, default in own.items()}


def arguments_for(pipeline: Any, request: Request) -> dict[str, Any]:
    """The call that the request stands for, with every default spelled out."""
    defaults = _defaults(pipeline)
    size, picture = request.size, request.image or next((control.image for control in request.controls), None)
    if size is None:
        size = size_for(picture, native_size(pipeline)) if picture else native_size(pipeline)
    given: dict[str, Any] = {
        "prompt": request.prompt,
        "negative_prompt": request.negative_prompt,
        "num_images_per_prompt": len(request.seeds),
        "generator": request.generators(),
        "num_inference_steps": request.steps,
        "guidance_scale": request.guidance,
        "strength": request.strength or defaults.get("strength"),
        "width": size[0],
        "height": size[1],
        "image": request.image and request.image.resize(size, Image.Resampling.LANCZOS),
        "mask_image": request.mask,
        "image_guidance_scale": request.image_guidance,
    }
    if request.controls:
        # With no picture to start from, diffusers calls the ControlNets' pictures `image`.
        given["control_image" if request.image else "image"] = [
            control.image.resize(size, Image.Resampling.LANCZOS) for control in request.controls
        ]
        given["controlnet_conditioning_scale"] = [float(control.scale) for control in request.controls]
    given |= own_arguments(pipeline, given)
    arguments = {
        name: defaults[name] if value is None else value for name, value in given.items() if name in defaults
    }
    if arguments["num_inference_steps"] * arguments.get("strength", 1) < 1:
        raise PublisherError("The strength leaves no step to run. Raise --strength or --steps.")
    trial_run(pipeline.scheduler, arguments["num_inference_steps"])
    if request.mask:
        # Inpainting pairs generators with images, and with one image would use the first for all.
        arguments |= {name: [arguments[name]] * len(request.seeds) for name in ("image", "mask_image")}
    elif "image_guidance_scale" in arguments:
        # Editing wants a picture for each of its results.
        arguments["image"] = [arguments["image"]] * len(request.seeds)
    return arguments


def call(pipeline: Any, label: str, arguments: dict[str, Any]) -> Any:
    """Run the pipeline, reporting its progress as events."""
    total = 1000
    done = 0
    pipeline.set_progress_bar_config(disable=True)
    with events.step(label, total) as advance:

        def on_step(_: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            nonlocal done
            reached = total * (index + 1) // pipeline.num_timesteps
            advance(reached - done)
            done = reached
            return tensors

        try:
            return pipeline(**arguments, callback_on_step_end=on_step)
        except ValueError as error:
            raise PublisherError(f"diffusers refuses these settings: {error}") from error
