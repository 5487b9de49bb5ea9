"""What an artifact can be asked to do, going by its manifest."""

from collections.abc import Collection, Sequence
from typing import get_args

from publisher.artifact.manifest import Manifest
from publisher.errors import PublisherError
from publisher.families.components import control_component, control_names, role_of, with_role
from publisher.families.family import TASK_BY_CHANNELS, Pipelines, Task
from publisher.families.known import pipelines_of
from publisher.families.slots import SLOTS, VAE

_NEEDS: dict[Task, str] = {
    "inpainting": "it is an inpainting model, which needs an image and a mask",
    "editing": "it is an editing model, which needs an image, no mask, and an instruction as its prompt",
}


def pipelines_for(manifest: Manifest) -> Pipelines | None:
    """None for a lone VAE, and for a family that only a newer publisher knows."""
    return pipelines_of(manifest.pipeline)


def _denoiser_width(manifest: Manifest, name: str) -> int | str | None:
    """The second size of one of its denoiser's inputs. None if it has no such input."""
    ports = (
        port
        for each in with_role(manifest.components, "denoiser")
        for port in manifest.components[each].inputs
    )
    return next((port.shape[1] for port in ports if port.name == name and port.shape[1:]), None)


def _task_of_denoiser(manifest: Manifest) -> Task | None:
    """The one task that its denoiser can do, if it takes more than latents."""
    channels = _denoiser_width(manifest, "sample")
    return TASK_BY_CHANNELS.get(channels) if isinstance(channels, int) else None


def is_refiner(manifest: Manifest) -> bool:
    """It lacks the first of the text encoders that its pipelines take."""
    pipelines, parts = pipelines_for(manifest), (*manifest.components, *manifest.left_out)
    return bool(pipelines and pipelines.has_refiner) and with_role(SLOTS, "text_encoder")[0] not in parts


def has_transformer(manifest: Manifest) -> bool:
    """Whether it is of one of the transformer families."""
    pipelines = pipelines_for(manifest)
    return bool(pipelines and pipelines.matches_flow)


def takes_reference(manifest: Manifest) -> bool:
    """Whether its denoiser looks at a given picture as further tokens, where others start from it."""
    pipelines = pipelines_for(manifest)
    return bool(pipelines and pipelines.by_task.get("image-to-image") == pipelines.by_task["text-to-image"])


def own_task(manifest: Manifest) -> Task:
    """The task that the model was made for."""
    pipelines = pipelines_for(manifest)
    stated = pipelines.tasks[manifest.pipeline or ""] if pipelines else "text-to-image"
    return _task_of_denoiser(manifest) or (
        "image-to-image" if stated == "text-to-image" and is_refiner(manifest) else stated
    )


def _components_needed(
    manifest: Manifest, pipelines: Pipelines, task: Task, controls: Sequence[str]
) -> set[str]:
    needed = {
        *manifest.components,
        *(name for name in manifest.left_out if name not in pipelines.optional_encoders),
        *VAE.components.values(),
        pipelines.prompt_encoder.name,
    }
    unused = [
        "control",
        "denoiser" if controls else "controlled_denoiser",
        *["encoder"] * (task == "text-to-image"),
    ]
    # A safety checker that was published is never dropped in silence.
    unused += [] if with_role(manifest.components, "safety_checker") else ["safety_checker"]
    return {name for name in needed if role_of(name) not in unused} | set(map(control_component, controls))


def task_obstacle(
    manifest: Manifest, task: Task, held: Collection[str] | None = None, controls: Sequence[str] = ()
) -> str | None:
    """Why the artifact cannot do this with the named ControlNets, or None.

    `held` are the components at hand, by default all.
    """
    pipelines, offered = pipelines_for(manifest), control_names(manifest.components)
    if pipelines is None:
        return (
            "it needs a newer publisher"
            if manifest.pipeline
            else "it is a lone VAE, which makes no pictures by itself"
        )
    if unknown := [name for name in controls if name not in offered]:
        advice = f"It has: {', '.join(offered)}" if offered else "Its recipe lists none under `controlnets`"
        return f"it has no ControlNet {unknown[0][:100]}. {advice}"
    held = manifest.components if held is None else held
    lacking = sorted(_components_needed(manifest, pipelines, task, controls) - set(held))
    if lacking or not with_role(held, "denoiser", "controlled_denoiser"):
        return f"it lacks {', '.join(lacking) or 'its denoiser'}"
    if (only := _task_of_denoiser(manifest)) and only != task:
        return _NEEDS[only]
    if controls and task != "text-to-image" and _denoiser_width(manifest, "timestep_cond"):
        return "with a ControlNet, diffusers draws an LCM only from text"
    if task == "editing" and not only:
        return "it is no editing model. Use image-to-image"
    if takes_reference(manifest) and manifest.variant.size and task != "text-to-image":
        return "its fixed size leaves no room for a picture's tokens. Take a variant that has no fixed size"
    if is_refiner(manifest) and task == "text-to-image":
        return "it is a refiner, which needs an image or a base model's latents"
    return None


def require_task(manifest: Manifest, task: Task, held: Collection[str], controls: Sequence[str] = ()) -> None:
    if task not in get_args(Task):
        raise PublisherError(f"There is no task {task}. Choose from: {', '.join(get_args(Task))}.")
    if cause := task_obstacle(manifest, task, held, controls):
        raise PublisherError(f"{manifest.name}:{manifest.tag} cannot do {task}: {cause}.")
