"""What an artifact can be asked to do, going by its manifest."""

from collections.abc import Collection

from publisher.artifact.manifest import Manifest
from publisher.errors import PublisherError
from publisher.families.family import Task

# What each task adds to the name of diffusers' pipeline class.
PIPELINE_INFIXES: dict[Task, str] = {
    "text-to-image": "",
    "image-to-image": "Img2Img",
    "inpainting": "Inpaint",
}


def is_xl(manifest: Manifest) -> bool:
    return "XL" in (manifest.pipeline or "")


def _unet_width(manifest: Manifest, port_name: str) -> int | str | None:
    ports = manifest.components["unet"].inputs if "unet" in manifest.components else ()
    return next((port.shape[1] for port in ports if port.name == port_name and port.shape[1:]), None)


def is_refiner(manifest: Manifest) -> bool:
    return is_xl(manifest) and "text_encoder" not in (*manifest.components, *manifest.left_out)


def own_task(manifest: Manifest) -> Task:
    """The task that the model was made for."""
    pipeline = manifest.pipeline or ""
    if "Inpaint" in pipeline or _unet_width(manifest, "sample") == 9:
        return "inpainting"
    return "image-to-image" if "Img2Img" in pipeline or is_refiner(manifest) else "text-to-image"


def task_obstacle(manifest: Manifest, task: Task, held: Collection[str] | None = None) -> str | None:
    """Why the artifact cannot do this, or None. `held` are the components at hand, by default all."""
    if manifest.pipeline is None:
        return "it is a lone VAE, which makes no pictures by itself"
    needed = {*manifest.components, *manifest.left_out, "unet", "vae_encoder", "vae_decoder"}
    needed.add("text_encoder_2" if is_xl(manifest) else "text_encoder")
    # A safety checker that was published is never dropped in silence.
    needed -= {"safety_checker"} - set(manifest.components)
    needed -= {"vae_encoder"} if task == "text-to-image" else set()
    if lacking := sorted(needed - set(manifest.components if held is None else held)):
        return f"it lacks {', '.join(lacking)}"
    if _unet_width(manifest, "sample") == 9 and task != "inpainting":
        return "it is an inpainting model, which needs an image and a mask"
    if is_refiner(manifest) and task == "text-to-image":
        return "it is a refiner, which needs an image or a base model's latents"
    return None


def require_task(manifest: Manifest, task: Task, held: Collection[str]) -> None:
    if task not in PIPELINE_INFIXES:
        raise PublisherError(f"There is no task {task}. Choose from: {', '.join(PIPELINE_INFIXES)}.")
    if cause := task_obstacle(manifest, task, held):
        raise PublisherError(f"{manifest.name}:{manifest.tag} cannot do {task}: {cause}.")
