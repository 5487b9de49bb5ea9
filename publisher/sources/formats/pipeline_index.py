"""model_index.json: which pipeline a folder holds, and the class of each of its parts."""

import re

from publisher.errors import SourceError
from publisher.sources.formats.config_fields import IndexFields, require_valid
from publisher.sources.formats.config_files import Config, read_config
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

ABSENT = [None, None]
CLASSES = {
    "unet": ("UNet2DConditionModel",),
    "vae": ("AutoencoderKL",),
    "text_encoder": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "text_encoder_2": ("CLIPTextModelWithProjection",),
    "safety_checker": ("StableDiffusionSafetyChecker",),
}
_PARTS = (*model_files.NETWORKS, *model_files.CARRIED, "vae_encoder", "vae_decoder")
# It serves image prompts alone, and a UNet that needs one is refused for its surplus tensors.
_UNUSED_PARTS = ("image_encoder",)
_STANDARD = re.compile(r"(StableDiffusion(XL)?|LatentConsistencyModel)(Img2Img|Inpaint)?Pipeline")
# Pipelines that may have the same parts as Stable Diffusion's, and do another job with them.
_OTHER_JOBS = re.compile(
    r"Flux|StableDiffusion3|Upscale|Depth|UnCLIP|InstructPix2Pix|LDM3D|Marigold|Video|GLIGEN"
)


def class_in(index: Config, name: str) -> str | None:
    match index.get(name):
        case [str(), str(class_name)]:
            return class_name
    return None


def _list_needed(index: Config, folder: Place, needed: tuple[str, ...]) -> list[str]:
    """List the networks that the pipeline cannot draw without, and that only the index lacks."""
    unlisted = [
        name
        for name in needed
        if not class_in(index, name) and (folder / name / model_files.CONFIG).is_file()
    ]
    for name in unlisted:
        index[name] = ["diffusers" if name == "vae" else "transformers", CLASSES[name][0]]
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
    if _OTHER_JOBS.search(class_name) or not class_in(index, "unet"):
        raise SourceError(
            f"{folder} is a {stated[:100]}, by its {model_files.INDEX}. Supported are the text-to-image, "
            "image-to-image and inpainting pipelines of Stable Diffusion 1, 2 and XL, which have a unet."
        )
    is_xl = "XL" in class_name or class_in(index, "text_encoder_2")
    notes = _list_needed(index, folder, ("vae", "text_encoder_2" if is_xl else "text_encoder"))
    if _STANDARD.fullmatch(class_name):
        return index | {"_class_name": class_name}, notes
    others = (name for name in stored if name not in (*_PARTS, *_UNUSED_PARTS, "_class_name"))
    if needed := next((name for name in others if class_in(stored, name)), None):
        raise SourceError(f"{folder} is a {stated[:100]}, whose {needed[:100]} is not supported.")
    size = "XL" if class_in(index, "text_encoder_2") else ""
    task = next((task for task in ("Inpaint", "Img2Img") if task in class_name), "")
    standard = f"StableDiffusion{size}{task}Pipeline"
    note = f"The source was saved by {stated[:100]}, whose code is not carried. It is built as a {standard}."
    return index | {"_class_name": standard}, [*notes, note]
