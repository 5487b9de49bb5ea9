"""Draws one picture with a variant and with its source, and holds the two together."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from publisher.artifact.manifest import Manifest
from publisher.artifact.tasks import has_transformer
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.checks import gate
from publisher.checks.built_model import BuiltModel, ReplayedModel
from publisher.checks.replay import Recording, record
from publisher.checks.source_pipeline import source_pipeline
from publisher.checks.stored_arrays import StoredArrays
from publisher.errors import CheckError
from publisher.families.components import role_of
from publisher.families.family import Task
from publisher.precisions import FAULT_LIMIT
from publisher.runtime.drawing import Control, Request, arguments_for, call
from publisher.runtime.generation import Picture, generate
from publisher.runtime.image_files import picture_of
from publisher.runtime.pipelines import Choices, assemble, long_prompt_length
from publisher.runtime.scheduling import make_scheduler, trial_run
from publisher.schedulers import SchedulerError

_PROMPT = "A lighthouse's keeper & the cat, photographed at dusk in 1987! (35mm, café)"
_STEPS = range(2, 9)
_SIZE = (88, 72)
# Many exported UNets take only multiples of 64 pixels.
_REPACKED_SIZE = (128, 128)
_USUAL_STEPS = 50
# A transformer's work grows with its tokens, and each step reads all its weights. One step is enough, because
# the scheduler is tried by itself, and the prompt is short enough to fit with a chat template around it.
_TRANSFORMER_REQUEST = Request("A keeper's cat, 1987! (café)", (0,), size=(96, 64), steps=1, prompt_length=48)


@dataclass(frozen=True)
class SourcePicture:
    """`pixels` are in [0, 1].

    `trial` is what the source's scheduler makes of a few numbers in all its steps.
    """

    pixels: NDArray[np.float32]
    recording: Recording
    trial: NDArray[np.float32]

    def stored(self) -> StoredArrays:
        rows = {f"{name} {at}": row for name, each in self.recording.items() for at, row in enumerate(each)}
        return StoredArrays.of({"": {"pixels": self.pixels, "trial": self.trial}, **rows})

    @classmethod
    def of(cls, stored: StoredArrays) -> "SourcePicture":
        groups, recording = stored.groups(), Recording()
        own = groups.pop("")
        for group, row in groups.items():
            recording.setdefault(group.rpartition(" ")[0], []).append(row)
        return cls(own["pixels"], recording, own["trial"])


def pattern(width: int, height: int) -> Image.Image:
    """Smooth colour, rings that get finer outwards, and steps from black to white."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    pixels = 0.8 * np.stack([x, -y, -x * y], axis=-1)
    distance = x**2 + (y + 0.12) ** 2
    pixels = np.where((distance < 0.45)[..., None], np.cos(70 * distance)[..., None], pixels)
    return picture_of(np.where((y > 0.75)[..., None], (np.round(x * 4) / 4)[..., None], pixels) / 2 + 0.5)


def with_start(request: Request, task: Task, start: Image.Image) -> Request:
    """The request with what the task needs: the picture, and for inpainting a mask over its middle."""
    mask = Image.new("L", start.size)
    ImageDraw.Draw(mask).ellipse([side * part for part in (0.25, 0.75) for side in start.size], fill=255)
    return replace(request, image=start, mask=mask if task == "inpainting" else None)


def _fewest_steps(checkpoint: Checkpoint) -> int:
    """Most schedulers can take two steps. PNDM with its Runge-Kutta start needs four."""
    scheduler = make_scheduler(json.loads(checkpoint.files[SCHEDULER_FILE]))
    for steps in _STEPS:
        with suppress(SchedulerError):
            trial_run(scheduler, steps)
            break
    return steps


def brief_request(
    checkpoint: Checkpoint, manifest: Manifest, task: Task, controls: Sequence[str] = ()
) -> Request:
    """A few steps at a small size. The guidance and the negative prompt are left to the artifact."""
    variant = manifest.variant
    if has_transformer(manifest):
        request = replace(_TRANSFORMER_REQUEST, size=variant.size or _TRANSFORMER_REQUEST.size)
        # A fixed batch fixes the prompt's length too.
        request = replace(request, prompt_length=None) if variant.batch else request
    else:
        request = _unet_request(checkpoint, manifest, controls)
    if task == "text-to-image":
        return request
    assert request.size
    return with_start(
        replace(request, strength=None if task == "editing" else 1), task, pattern(*request.size)
    )


def _unet_request(checkpoint: Checkpoint, manifest: Manifest, controls: Sequence[str]) -> Request:
    size = manifest.variant.size or (_REPACKED_SIZE if manifest.repacked else _SIZE)
    # Each has a picture and a scale of its own, so that none can stand in for another.
    steering = [
        Control(name, pattern(*size).rotate(40 * at), 1 / (at + 1)) for at, name in enumerate(controls, 1)
    ]
    prompt = " ".join([*manifest.tokens[:1], _PROMPT])
    return Request(prompt, (0,), size=size, steps=_fewest_steps(checkpoint), controls=tuple(steering))


def draw_source(
    checkpoint: Checkpoint,
    manifest: Manifest,
    networks: Mapping[str, Any],
    task: Task,
    request: Request,
    label: str,
    *,
    recorded: bool,
) -> SourcePicture:
    """With the recipe's sampling settings for what the request leaves open."""
    own = checkpoint.sampling
    length = request.prompt_length or long_prompt_length(manifest)
    request = replace(
        request, guidance=own.guidance, negative_prompt=own.negative_prompt, prompt_length=length
    )
    pipeline = source_pipeline(checkpoint, manifest, networks, task, request)
    recording = record(networks, checkpoint.networks) if recorded else {}
    trial = trial_run(pipeline.scheduler, own.steps or _USUAL_STEPS).numpy()
    output = call(pipeline, label, arguments_for(pipeline, request) | {"output_type": "np"})
    return SourcePicture(output.images[0], recording, trial)


def _without_safety_checker(model: BuiltModel) -> BuiltModel:
    components = {
        name: each for name, each in model.manifest.components.items() if role_of(name) != "safety_checker"
    }
    return replace(
        model, manifest=model.manifest.model_copy(update={"components": components}), held=(*components,)
    )


def require_same_wiring(model: BuiltModel, task: Task, request: Request, source: SourcePicture) -> None:
    """Raise CheckError unless the variant, given the source's networks, draws exactly its picture."""
    model = _without_safety_checker(model)
    replayed = ReplayedModel(
        model.folder, model.manifest, model.held, model.reference, recording=source.recording
    )
    (picture,) = generate(replayed, request, label=f"Replaying {model.manifest.tag}")
    if not gate.relative_error(picture.pixels[None], source.pixels[None]) <= FAULT_LIMIT:
        raise CheckError("its pipeline makes another picture of the decoder's output than diffusers does.")
    pipeline = assemble(replayed, replayed.components(), task, Choices())
    steps = pipeline.sampling.steps or _USUAL_STEPS
    if not gate.relative_error(trial_run(pipeline.scheduler, steps).numpy(), source.trial) <= FAULT_LIMIT:
        raise CheckError(f"in {steps} steps, its scheduler does not do what the source's does.")


def draw_variant(model: BuiltModel, request: Request, label: str) -> tuple[Picture, bool]:
    """The picture as it is before the safety checker, and whether that flagged it."""
    (picture,) = generate(model, request, label=label)
    if not picture.flagged:
        return picture, False
    return generate(_without_safety_checker(model), request, label=label)[0], True


def psnr(pixels: NDArray[Any], expected: NDArray[Any]) -> float:
    """Of pictures in [0, 1]."""
    return gate.psnr(pixels * 2 - 1, expected * 2 - 1)
