"""model_index.json: which pipeline a folder holds, and the class of each of its parts."""

import re

from publisher.errors import SourceError
from publisher.families.components import NETWORK_OF, with_role
from publisher.families.family import Pipelines, Task
from publisher.families.known import PIPELINES, pipelines_of
from publisher.families.slots import SLOTS, UNET, VAE
from publisher.networks.config_fields import require_valid
from publisher.networks.kinds import kind_of
from publisher.schedulers import Config
from publisher.sources.formats.config_files import read_config
from publisher.sources.formats.pipeline_fields import IndexFields
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

ABSENT = [None, None]
_PARTS = (*SLOTS, *NETWORK_OF, *model_files.CARRIED)
# It serves image prompts alone, and a UNet that needs one is refused for its surplus tensors.
_UNUSED_PARTS = ("image_encoder",)
_TASK_WORDS: dict[str, Task] = {
    "Inpaint": "inpainting",
    "Img2Img": "image-to-image",
    "InstructPix2Pix": "editing",
}
# Pipelines that may have the same parts as Stable Diffusion's, and do another job with them.
_OTHER_JOBS = re.compile(r"Upscale|Depth|UnCLIP|XLInstructPix2Pix|LDM3D|Marigold|Video|GLIGEN")


def class_in(index: Config, name: str) -> str | None:
    match index.get(name):
        case [str(), str(class_name)]:
            return class_name
    return None


def index_entry(class_name: str) -> list[str]:
    """How an index names a network of this class."""
    return [kind_of(class_name).library, class_name]


def _likely_pipelines(index: Config, folder: Place) -> Pipelines:
    """For a class that has code of its own. Later families have the earlier ones' text encoders too."""
    for pipelines in reversed([each for each in PIPELINES if not each.matches_flow]):
        encoder = pipelines.prompt_encoder.name
        if class_in(index, encoder) or (folder / encoder / model_files.CONFIG).is_file():
            return pipelines
    return PIPELINES[0]


def _list_needed(index: Config, folder: Place, pipelines: Pipelines) -> list[str]:
    """List the networks that the pipeline cannot draw without, and that only the index lacks."""
    unlisted = [
        name
        for name in (VAE.name, pipelines.prompt_encoder.name)
        if not class_in(index, name) and (folder / name / model_files.CONFIG).is_file()
    ]
    for name in unlisted:
        index[name] = index_entry(pipelines.classes[name][0])
    return [f"The folder's {name} is used, which its {model_files.INDEX} does not list." for name in unlisted]


def read_index(folder: Place) -> tuple[Config, list[str]]:
    """The index with a standard class and the parts that an artifact can hold, and notes on repairs."""
    file = folder / model_files.INDEX
    stored = read_config(file)
    require_valid(IndexFields, stored, str(file))
    index = {
        key: value for key, value in stored.items() if key in _PARTS or not isinstance(value, list | dict)
    }
    for name in index.keys() & _PARTS:
        if class_name := class_in(index, name):
            # A folder that Flax saved may hold torch's weights too.
            index[name] = [index[name][0], class_name.removeprefix("Flax")]
        elif index[name] not in (ABSENT, None):
            raise SourceError(f"{file} has a wrong {name}: it must be a library and a class, or two nulls.")
    # A pipeline with code of its own is named by its module and its class.
    stated = str(class_in(stored, "_class_name") or stored.get("_class_name") or "pipeline of no named class")
    class_name = stated.removeprefix("Flax").removeprefix("ORT").replace("Onnx", "")
    pipelines = pipelines_of(class_name)
    # Only a UNet's pipeline is taken for the standard one. Kontext has FLUX.1's parts, and another job.
    if not pipelines and class_in(index, UNET.name) and not _OTHER_JOBS.search(class_name):
        pipelines = _likely_pipelines(index, folder)
    if not pipelines or not any(class_in(index, name) for name in with_role(pipelines.classes, "denoiser")):
        raise SourceError(
            f"{folder} is a {stated[:100]}, by its {model_files.INDEX}. Supported are the text-to-image, "
            "image-to-image and inpainting pipelines of Stable Diffusion 1, 2, XL and 3, FLUX.1, FLUX.2 "
            "klein and Z-Image, and InstructPix2Pix. Each needs its unet or transformer."
        )
    notes = _list_needed(index, folder, pipelines)
    if class_name in pipelines.tasks:
        return index | {"_class_name": class_name}, notes
    others = (name for name in stored if name not in (*_PARTS, *_UNUSED_PARTS, "_class_name"))
    if needed := next((name for name in others if class_in(stored, name)), None):
        advice = " Name its base model in `source`, and that under `controlnets`." * (needed == "controlnet")
        raise SourceError(f"{folder} is a {stated[:100]}, whose {needed[:100]} is not supported.{advice}")
    tasks = (task for word, task in _TASK_WORDS.items() if word in class_name and task in pipelines.by_task)
    standard = pipelines.by_task[next(tasks, "text-to-image")]
    note = f"The source was saved by {stated[:100]}, whose code is not carried. It is built as a {standard}."
    return index | {"_class_name": standard}, [*notes, note]
