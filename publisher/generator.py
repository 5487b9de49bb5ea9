"""From a reference or a folder to a model that can run here, and to a pipeline."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from publisher.artifact.documents import MANIFEST
from publisher.artifact.reading import held_components, read_manifest
from publisher.artifact.tasks import has_transformer, own_task, require_task
from publisher.artifact.verification import refuse, verify_folder
from publisher.cache_leases import Lease
from publisher.errors import PublisherError, require_extra
from publisher.families.family import Task
from publisher.puller.choice import obstacle_to, version_obstacle
from publisher.puller.pulling import pull
from publisher.recipe import vocabulary

if TYPE_CHECKING:
    from publisher.runtime.models import Model

_HUB = "hf://"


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
    lease = Lease()
    with ExitStack() as stack:
        # Graphs are loaded when they are first needed. Nobody can clean a cache that is read-only.
        with suppress(OSError):
            stack.enter_context(nullcontext() if is_folder else lease.collecting())
        folder = (
            Path(given) if is_folder else pull(given, source=source, offline=offline, runnable=device is None)
        )
    manifest = read_manifest(folder)
    whole = f"{source}/{given}" if source and source.startswith(_HUB) and "/" not in given else given
    namespace = "" if is_folder else "".join(whole.removeprefix(_HUB).rpartition("/")[:2])
    reference = f"{namespace}{manifest.name}:{manifest.tag}@{manifest.digest}"
    model = Model(folder.resolve(), manifest, held_components(folder, manifest), reference, device)
    weakref.finalize(model, lease.end)
    cause = version_obstacle(manifest, uses_own_target=False) if device else obstacle_to(manifest)
    if cause := cause or (device and model.device_obstacle()):
        raise PublisherError(f"{manifest.name}:{manifest.tag} cannot run on this machine. {cause}")
    if is_folder:
        # A damaged weight loads in silence. A file that someone put beside the artifact's does no harm.
        refuse(folder, (found for found in verify_folder(folder).differences if found.kind != "extra"))
    return model


def load_pipeline(
    ref: str | PathLike[str],
    *,
    task: Task | None = None,
    controlnets: str | Sequence[str] = (),
    scheduler: str | None = None,
    spacing: str | None = None,
    sigmas: str | None = None,
    weighted: bool = False,
    source: str | None = None,
    device: str | None = None,
    offline: bool = False,
    keep_loaded: bool | None = None,
) -> Any:
    """A diffusers pipeline whose networks are the artifact's graphs.

    `ref` is an artifact's folder, or a reference to pull from `source`. `task` is "text-to-image",
    "image-to-image", "inpainting" or "editing"; by default the one that the model was made for. `controlnets`
    names one of the artifact's ControlNets, or a list of them, and gives diffusers' pipeline for those.
    `scheduler` is a name such as "euler"; `spacing` and `sigmas` are as in a recipe's `sampling`. With
    `weighted`, prompts may hold `(word:1.2)`. `device` names a target whose provider runs the graphs in place
    of the variant's own, or for an `openvino` variant a device such as "GPU".

    With `keep_loaded`, all the graphs stay in memory between calls. Without it, each is freed as the next is
    loaded, which is the default for the transformer families.
    """
    scheduler = vocabulary.chosen("scheduler", vocabulary.scheduler_name, scheduler)
    spacing = vocabulary.chosen("spacing", vocabulary.spacing_name, spacing)
    sigmas = vocabulary.chosen("sigmas", vocabulary.sigmas_name, sigmas)
    model = open_model(ref, source=source, device=device, offline=offline)
    task = task or own_task(model.manifest)
    require_task(
        model.manifest, task, model.held, [controlnets] if isinstance(controlnets, str) else controlnets
    )
    from publisher.runtime.pipelines import Choices, assemble

    one_at_a_time = has_transformer(model.manifest) if keep_loaded is None else not keep_loaded
    components = model.components(one_at_a_time=one_at_a_time)
    pipeline = assemble(model, components, task, Choices(scheduler, spacing, sigmas, weighted), controlnets)
    pipeline._artifact = model  # Its files stay in the cache for as long as it lives.
    return pipeline
