"""Pictures from a model. The `generate` command and the checks both draw with this."""

import inspect
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from publisher import events, schedulers
from publisher.artifact.tasks import has_transformer, own_task, pipelines_for, require_task, takes_reference
from publisher.errors import PublisherError
from publisher.families.family import Task
from publisher.runtime.drawing import Request, arguments_for, call
from publisher.runtime.graph_runner import GraphRunner
from publisher.runtime.image_files import keep_unmasked, picture_of
from publisher.runtime.models import Model
from publisher.runtime.pipeline_parts import denoiser_of, matches_flow
from publisher.runtime.pipelines import Choices, assemble, pools_residuals
from publisher.runtime.profiling import Profile, add_to_profile
from publisher.runtime.scheduling import config_of, continuing

REFINE_FROM = 0.8


@dataclass(frozen=True)
class Picture:
    """`record` says how to make it again. A `flagged` picture was blacked out by the safety checker.

    `pixels` are the pipeline's own, in [0, 1], before rounding and before a mask's black is put back.
    """

    image: Image.Image
    pixels: NDArray[np.float32]
    record: dict[str, object]
    flagged: bool


@contextmanager
def _running(
    model: Model,
    task: Task,
    choices: Choices,
    profile: Profile | None,
    controls: Sequence[str] = (),
    prefix: str = "",
) -> Iterator[Any]:
    """A pipeline whose sessions are freed on the way out, so that a refiner has the memory to itself."""

    def free(component: GraphRunner) -> None:
        if profile:
            add_to_profile(profile, component, prefix)
        component.close()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as traces:
        # SDXL's text encoders take turns, and a profile would list each of them twice.
        one_at_a_time = not profile or has_transformer(model.manifest)
        components = model.components(
            Path(traces) if profile else None, one_at_a_time=one_at_a_time, free=free
        )
        try:
            yield assemble(model, components, task, choices, controls)
            for component in components.values():
                free(component)
        finally:
            for component in components.values():
                component.close()


def _fit(request: Request, model: Model) -> Request:
    fixed = model.manifest.variant.size
    if fixed and request.size not in (None, fixed):
        raise PublisherError(
            f"{model.manifest.name}:{model.manifest.tag} makes only {fixed[0]}x{fixed[1]} pictures. "
            "Leave out --size, or take a variant that has no fixed size."
        )
    return replace(request, size=fixed or request.size)


def _record(pipeline: Any, arguments: dict[str, Any], choices: Choices) -> dict[str, object]:
    config = config_of(pipeline.scheduler)
    name = schedulers.name_of(config)
    # A class's name says all, unless the class has other solvers or sigmas than its usual ones.
    is_usual = name in schedulers.SCHEDULERS and "sde" not in name
    return {
        "prompt": arguments["prompt"],
        "negative_prompt": arguments.get("negative_prompt"),
        "weighted": choices.weighted or None,
        "steps": arguments["num_inference_steps"],
        "guidance": arguments["guidance_scale"],
        "strength": arguments.get("strength"),
        "image_guidance": arguments.get("image_guidance_scale"),
        "scheduler": config["_class_name"] if is_usual else name,
        "spacing": choices.spacing,
        "sigmas": choices.sigmas,
    }


def _skipped_share(scheduler: Any, arguments: dict[str, Any]) -> float:
    """How far into the noise schedule the first step lies. A low strength starts past the handover."""
    steps = arguments["num_inference_steps"]
    skipped = steps - int(steps * arguments.get("strength", 1))
    first = int(scheduler.timesteps[skipped * scheduler.order])
    return float(1 - (first + 1) / scheduler.config.num_train_timesteps)


def _task_of(request: Request, model: Model) -> Task:
    edits = own_task(model.manifest) == "editing"
    if edits and request.strength is not None:
        raise PublisherError("An editing model takes no --strength. --image-guidance says how much it keeps.")
    if not edits and request.image_guidance is not None:
        raise PublisherError(
            "--image-guidance is for editing models, such as InstructPix2Pix. Use --strength."
        )
    if takes_reference(model.manifest) and request.strength is not None and not request.mask:
        raise PublisherError(
            "This model looks at --image and draws a new picture, so it takes no --strength. Say in the "
            "prompt what to change, or give a --mask."
        )
    if request.mask:
        return "inpainting"
    return ("editing" if edits else "image-to-image") if request.image else "text-to-image"


def _runs_unguided_pass(pipeline: Any, guidance: float) -> bool:
    """Each pipeline has its own rule, which reads the scale that its call stores here. FLUX.1's has none."""
    pipeline._guidance_scale, pipeline._image_guidance_scale = guidance, 1
    return bool(getattr(pipeline, "do_classifier_free_guidance", False))


def _notice_unused(pipeline: Any, request: Request, arguments: dict[str, Any]) -> None:
    """Say which parts of the request will not change the picture."""
    is_guided = _runs_unguided_pass(pipeline, arguments["guidance_scale"])
    if request.negative_prompt and not is_guided:
        events.notice(
            "The negative prompt has no effect, because this model and --guidance run no unguided pass."
        )
    elif request.negative_prompt and "negative_prompt" not in arguments:
        events.notice("The negative prompt has no effect, because this model's pipeline takes none.")
    if not matches_flow(pipeline):
        return
    is_input = any(port.name == "guidance" for port in denoiser_of(pipeline).graph("denoiser").inputs)
    if (request.guidance or 0) > 1 and not is_guided and not is_input:
        events.notice("--guidance has no effect, because this model was distilled to draw without it.")
    steps, strength = arguments["num_inference_steps"], arguments.get("strength", 1)
    if request.strength and strength < 1 and steps - steps * strength < 1:
        events.notice(
            f"A strength of {strength:g} skips none of the {steps} steps, and acts as 1. Lower it, or raise "
            "--steps."
        )


def generate(
    model: Model,
    request: Request,
    choices: Choices = Choices(),  # noqa: B008 (frozen)
    *,
    refiner: Model | None = None,
    refine_from: float = REFINE_FROM,
    profile: Profile | None = None,
    label: str = "Generating",
) -> list[Picture]:
    """The request's image and mask decide the task. A refiner takes over at the fraction `refine_from`."""
    task, controls = _task_of(request, model), [control.name for control in request.controls]
    refiner_task: Task = "inpainting" if request.mask else "image-to-image"
    require_task(model.manifest, task, model.held, controls)
    # If the first ControlNet pools, diffusers runs all the others in guess mode.
    steering = sorted(request.controls, key=lambda control: pools_residuals(model, control.name))
    controls = [control.name for control in steering]
    asked_size, request = request.size, _fit(replace(request, controls=tuple(steering)), model)
    if refiner:
        pipelines = pipelines_for(model.manifest)
        if not (pipelines and pipelines.has_refiner and pipelines is pipelines_for(refiner.manifest)):
            raise PublisherError("A refiner and the model that it follows must both be SDXL.")
        require_task(refiner.manifest, refiner_task, refiner.held)
        request = _fit(request, refiner)

    with _running(model, task, choices, profile, controls) as pipeline:
        if refiner and "denoising_end" not in inspect.signature(pipeline.__call__).parameters:
            raise PublisherError(
                f"With a ControlNet, diffusers cannot stop {task} early for a refiner. "
                "Draw without it, and give the picture to the refiner with --image."
            )
        arguments: dict[str, Any] = arguments_for(pipeline, request) | {"output_type": "np"}
        _notice_unused(pipeline, request, arguments)
        handover: dict[str, Any] = {"denoising_end": refine_from, "output_type": "latent"} if refiner else {}
        output = call(pipeline, label, arguments | handover)
        record = _record(pipeline, arguments, choices) | {"model": model.reference, "task": task}
        record["controls"] = ", ".join(f"{each.name} {each.scale:g}" for each in request.controls) or None
    if refiner:
        scheduler = pipeline.scheduler
        start = max(refine_from, _skipped_share(scheduler, arguments))
        with _running(
            refiner, refiner_task, Choices(weighted=choices.weighted), profile, prefix="refiner "
        ) as pipeline:
            pipeline.scheduler = continuing(scheduler, pipeline.scheduler)
            unwanted = ["strength", "control_image", "controlnet_conditioning_scale"]
            unwanted += [] if request.mask else ["width", "height"]
            shared = {name: value for name, value in arguments.items() if name not in unwanted}
            handover = {"image": output.images, "denoising_start": start}
            output = call(pipeline, "Refining", shared | handover)
        record |= {"refiner": refiner.reference, "refine_from": refine_from}
    height, width = output.images[0].shape[:2]
    if matches_flow(pipeline) and (width, height) != (arguments["width"], arguments["height"]):
        events.notice(f"The picture was drawn at {width}x{height}, the most that this pipeline takes.")
    flags = getattr(output, "nsfw_content_detected", None) or [False] * len(output.images)
    pictures = []
    for pixels, seed, flagged in zip(output.images, request.seeds, flags, strict=True):
        image = picture_of(pixels)
        if request.image and request.mask and not flagged:
            image = keep_unmasked(image, request.image, request.mask, asked_size or request.image.size)
        pictures.append(Picture(image, pixels, record | {"seed": seed}, flagged))
    return pictures
