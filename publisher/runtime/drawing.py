"""One request for pictures, turned into calls of diffusers' pipelines."""

import inspect
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from PIL import Image

from publisher import events
from publisher.errors import PublisherError
from publisher.families.known import PIPELINES
from publisher.runtime.picture_sizes import native_size, side_multiple, size_for
from publisher.runtime.pipeline_parts import matches_flow
from publisher.runtime.pipelines import own_arguments
from publisher.runtime.scheduling import trial_run


@dataclass(frozen=True)
class Control:
    """A ControlNet, by its name in the recipe, with the picture that steers it and how strongly it does."""

    name: str
    image: Image.Image
    scale: float = 1.0


@dataclass(frozen=True)
class Request:
    """One picture for each seed.

    What is None takes the model's own setting, or else the pipeline's default. `prompt_length` is the
    tokens that T5 or Qwen3 is given.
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
    prompt_length: int | None = None

    def generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self.seeds]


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
    native, multiple = native_size(pipeline), side_multiple(pipeline)
    size = size or (size_for(picture, native, multiple) if picture else native)
    # A picture that a transformer only looks at keeps its own shape, whatever the size of the result.
    is_reference = matches_flow(pipeline) and "strength" not in defaults
    image_size = size_for(picture, native, multiple) if picture and is_reference and request.size else size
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
        "image": request.image and request.image.resize(image_size, Image.Resampling.LANCZOS),
        "mask_image": request.mask,
        "image_guidance_scale": request.image_guidance,
        "max_sequence_length": request.prompt_length,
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
    if "image_reference" in defaults or is_reference:
        # klein takes a list as several pictures to look at, and draws no random numbers to encode one.
        return arguments
    if request.mask:
        # Inpainting pairs generators with images, and with one image would use the first for all.
        arguments |= {name: [arguments[name]] * len(request.seeds) for name in ("image", "mask_image")}
    elif "image_guidance_scale" in arguments or (request.image and matches_flow(pipeline)):
        # These want a picture for each of their results too.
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
