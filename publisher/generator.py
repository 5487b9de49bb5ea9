"""From a reference or a folder to a pipeline, and to pictures."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from publisher.artifact.documents import MANIFEST
from publisher.artifact.folder import held_components, read_manifest
from publisher.artifact.tasks import PIPELINE_INFIXES, Task, is_xl, own_task, task_obstacle
from publisher.artifact.verification import refuse, verify_folder
from publisher.errors import PublisherError, require_extra
from publisher.puller import pull
from publisher.puller.choice import obstacle_to
from publisher.recipe.vocabulary import scheduler_class

if TYPE_CHECKING:
    from PIL.Image import Image

    from publisher.runtime.drawing import Request
    from publisher.runtime.models import Model
    from publisher.runtime.profiling import Profile

REFINE_FROM = 0.8
_HUB = "hf://"


@dataclass(frozen=True)
class Picture:
    """`record` says how to make it again. A `flagged` picture was blacked out by the safety checker."""

    image: "Image"
    record: dict[str, object]
    flagged: bool


def require_generate_extra() -> None:
    require_extra("generate", "diffusers", "transformers", "torch")


def open_model(
    ref: str | PathLike[str], *, source: str | None = None, device: str | None = None, offline: bool = False
) -> "Model":
    """Pull a reference or verify a folder, after making sure that it can run here."""
    require_generate_extra()
    from publisher.runtime.models import Model

    given = fspath(ref)
    is_folder = Path(given).is_dir() and (source is None or (Path(given) / MANIFEST).is_file())
    if not is_folder and (given.startswith((".", "/", "~")) or "\\" in given):
        raise PublisherError(f"There is no artifact's folder at {given}.")
    folder = (
        Path(given) if is_folder else pull(given, source=source, offline=offline, runnable=device is None)
    )
    manifest = read_manifest(folder)
    whole = f"{source}/{given}" if source and source.startswith(_HUB) and "/" not in given else given
    namespace = "" if is_folder else "".join(whole.removeprefix(_HUB).rpartition("/")[:2])
    reference = f"{namespace}{manifest.name}:{manifest.tag}@{manifest.digest}"
    model = Model(folder.resolve(), manifest, held_components(folder, manifest), reference, device)
    if cause := (model.device_obstacle() if device else obstacle_to(manifest)):
        raise PublisherError(f"{manifest.name}:{manifest.tag} cannot run on this machine. {cause}")
    if is_folder:
        # A damaged weight loads in silence. A file that someone put beside the artifact's does no harm.
        refuse(folder, (found for found in verify_folder(folder).differences if found.kind != "extra"))
    return model


def _require_task(model: "Model", task: Task) -> None:
    if task not in PIPELINE_INFIXES:
        raise PublisherError(f"There is no task {task}. Choose from: {', '.join(PIPELINE_INFIXES)}.")
    if cause := task_obstacle(model.manifest, task, model.held):
        raise PublisherError(f"{model.manifest.name}:{model.manifest.tag} cannot do {task}: {cause}.")


def _scheduler_class(name: str | None) -> str | None:
    try:
        return None if name is None else scheduler_class(name)
    except ValueError as error:
        raise PublisherError(f"The scheduler {error}") from None


def load_pipeline(
    ref: str | PathLike[str],
    *,
    task: Task | None = None,
    scheduler: str | None = None,
    source: str | None = None,
    device: str | None = None,
    offline: bool = False,
) -> Any:
    """A diffusers pipeline whose networks are the artifact's graphs.

    `ref` is an artifact's folder, or a reference to pull from `source`. `task` is "text-to-image",
    "image-to-image" or "inpainting"; by default the one that the model was made for. `scheduler` is a name
    such as "euler". `device` names a target whose provider runs the graphs in place of the variant's own,
    or for OpenVINO IR a device such as "GPU".
    """
    class_name = _scheduler_class(scheduler)
    model = open_model(ref, source=source, device=device, offline=offline)
    task = task or own_task(model.manifest)
    _require_task(model, task)
    from publisher.runtime.pipelines import assemble, graph_modules

    return assemble(
        model.folder, model.manifest, graph_modules(model.folder, model.components()), task, class_name
    )


@contextmanager
def _running(
    model: "Model", task: Task, scheduler: str | None, profile: "Profile | None", prefix: str = ""
) -> Iterator[Any]:
    """A pipeline whose sessions are freed on the way out, so that a refiner has the memory to itself."""
    from publisher.runtime.pipelines import assemble, graph_modules
    from publisher.runtime.profiling import add_to_profile

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as traces:
        components = model.components(Path(traces) if profile else None)
        try:
            yield assemble(
                model.folder, model.manifest, graph_modules(model.folder, components), task, scheduler
            )
            if profile:
                add_to_profile(profile, components.values(), prefix)
        finally:
            for component in components.values():
                component.close()


def _fit(request: "Request", model: "Model") -> "Request":
    fixed = model.manifest.variant.size
    if fixed and request.size not in (None, fixed):
        raise PublisherError(
            f"{model.manifest.name}:{model.manifest.tag} makes only {fixed[0]}x{fixed[1]} pictures. "
            "Leave out --size, or take a variant that has no fixed size."
        )
    return replace(request, size=fixed or request.size)


def generate(
    model: "Model",
    request: "Request",
    *,
    scheduler: str | None = None,
    refiner: "Model | None" = None,
    refine_from: float = REFINE_FROM,
    profile: "Profile | None" = None,
) -> list[Picture]:
    """The request's image and mask decide the task. A refiner takes over at the fraction `refine_from`."""
    from publisher.runtime.drawing import arguments_for, call

    task: Task = "inpainting" if request.mask else "image-to-image" if request.image else "text-to-image"
    refiner_task: Task = "inpainting" if request.mask else "image-to-image"
    scheduler = _scheduler_class(scheduler)
    _require_task(model, task)
    request = _fit(request, model)
    if refiner:
        if not (is_xl(model.manifest) and is_xl(refiner.manifest)):
            raise PublisherError("A refiner and the model that it follows must both be SDXL.")
        _require_task(refiner, refiner_task)
        request = _fit(request, refiner)

    with _running(model, task, scheduler, profile) as pipeline:
        arguments = arguments_for(pipeline, request)
        handover: dict[str, Any] = {"denoising_end": refine_from, "output_type": "latent"} if refiner else {}
        output = call(pipeline, "Generating", arguments | handover)
        record = {
            "prompt": request.prompt,
            "negative_prompt": request.negative_prompt,
            "model": model.reference,
            "task": task,
            "steps": arguments["num_inference_steps"],
            "guidance": arguments["guidance_scale"],
            "strength": arguments.get("strength"),
            "scheduler": type(pipeline.scheduler).__name__,
        }
    if refiner:
        with _running(refiner, refiner_task, scheduler, profile, "refiner ") as pipeline:
            unwanted = ("strength",) if request.mask else ("strength", "width", "height")
            shared = {name: value for name, value in arguments.items() if name not in unwanted}
            handover = {"image": output.images, "denoising_start": refine_from}
            output = call(pipeline, "Refining", shared | handover)
        record |= {"refiner": refiner.reference, "refine_from": refine_from}
    flags = getattr(output, "nsfw_content_detected", None) or [False] * len(output.images)
    return [
        Picture(image, record | {"seed": seed}, flagged)
        for image, seed, flagged in zip(output.images, request.seeds, flags, strict=True)
    ]
