"""A pipeline's configs and the small files that an artifact carries, cleared of local paths."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from publisher.checkpoint import SCHEDULER_FILE
from publisher.errors import SourceError
from publisher.sources import layout
from publisher.sources.places import Place

Config = dict[str, Any]

ABSENT = [None, None]
CLASSES = {
    "unet": ("UNet2DConditionModel",),
    "vae": ("AutoencoderKL",),
    "text_encoder": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "text_encoder_2": ("CLIPTextModelWithProjection",),
    "safety_checker": ("StableDiffusionSafetyChecker",),
}
_PIPELINE = re.compile(r"(StableDiffusion(XL)?|LatentConsistencyModel)(Img2Img|Inpaint)?Pipeline")
_LOCAL_KEY = re.compile(r"_commit_hash|is_local|local_files_only|(hf_|use_auth_)?token|.*_(path|file|dir)")
_LOCAL_VALUE = re.compile(r"(/|\\\\|~/|\.\.?[/\\]|[A-Za-z]:[/\\])[^/\\]+[/\\]")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_Depth = Annotated[int, Field(ge=0, le=64)]


class _Structure(BaseModel, strict=True):
    """The config fields that tensor names depend on. diffusers judges the rest."""

    block_out_channels: list[int] = Field([], max_length=16)
    down_block_types: list[str] = Field([], max_length=16)
    up_block_types: list[str] = Field([], max_length=16)
    layers_per_block: _Depth | Annotated[list[_Depth], Field(max_length=16)] = 2
    num_hidden_layers: int = Field(12, ge=1, le=1000)
    scaling_factor: float = 1


@dataclass
class Blueprint:
    """All of a pipeline but its weights. `configs` has one for each network that `index` names."""

    index: Config
    configs: dict[str, Config]
    scheduler: Config
    files: dict[str, bytes]

    def set_scheduler(self, config: Config) -> None:
        self.scheduler = config
        self.index["scheduler"] = ["diffusers", config["_class_name"]]
        self.files[SCHEDULER_FILE] = encode(config)


def without_local_traces(value: Any) -> Any:
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if not _LOCAL_KEY.fullmatch(key))
        return {key: without_local_traces(item) for key, item in kept if not _is_path(item)}
    if isinstance(value, list):
        return [without_local_traces(item) for item in value if not _is_path(item)]
    return value


def _is_path(value: object) -> bool:
    return isinstance(value, str) and bool(_LOCAL_VALUE.match(value))


def encode(document: Config) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def read_config(file: Place) -> Config:
    config: Config = without_local_traces(file.read_json())
    try:
        _Structure.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SourceError(f"{file} has a wrong {problem['loc'][0]}: {problem['msg']}.") from None
    return config


def class_in(index: Config, name: str) -> str | None:
    match index.get(name):
        case [str(), str(class_name)]:
            return class_name
    return None


def read_index(folder: Place) -> Config:
    """model_index.json with its settings and the components that an artifact can hold."""
    stored = without_local_traces((folder / layout.INDEX).read_json())
    known = (*layout.NETWORKS, *layout.CARRIED, "vae_encoder", "vae_decoder")
    return {
        key: value
        for key, value in stored.items()
        if key in known or key == "_class_name" or not isinstance(value, list | dict)
    }


def require_supported(folder: Place, index: Config) -> None:
    if not _PIPELINE.fullmatch(str(index.get("_class_name"))) or not class_in(index, "unet"):
        raise SourceError(
            f"{folder} is a {index.get('_class_name', 'pipeline of no named class')}. Supported are the "
            "text-to-image, image-to-image and inpainting pipelines of Stable Diffusion 1, 2 and XL."
        )


def read_blueprint(folder: Place, *, safety_checker: bool) -> Blueprint:
    index = read_index(folder)
    require_supported(folder, index)
    configs = {}
    for name in layout.NETWORKS:
        class_name = class_in(index, name)
        if class_name is None or (name == "safety_checker" and not safety_checker):
            continue
        if class_name not in CLASSES[name]:
            raise SourceError(
                f"The {name} of {folder} is a {class_name}; only {CLASSES[name][0]} is supported."
            )
        if name == "safety_checker" and not (folder / name).children():
            raise SourceError(
                f"{folder} lists a safety checker and lacks its folder. Restore it, or set "
                "`safety_checker: false` in the recipe."
            )
        configs[name] = read_config(folder / name / layout.CONFIG)
    return Blueprint(index, configs, read_scheduler(folder, index), carried_files(folder, index))


def read_scheduler(folder: Place, index: Config) -> Config:
    """diffusers goes by the class in the index, where the two files disagree."""
    config: Config = without_local_traces((folder / SCHEDULER_FILE).read_json())
    class_name = class_in(index, "scheduler") or config.get("_class_name")
    if not isinstance(class_name, str):
        raise SourceError(f"{folder / SCHEDULER_FILE} names no scheduler class.")
    return config | {"_class_name": class_name}


def carried_files(folder: Place, index: Config) -> dict[str, bytes]:
    """Tokenizers, feature extractor and licence. Brings their entries in `index` up to date."""
    files = licences(folder)
    for name in layout.TOKENIZERS:
        if class_in(index, name):
            files |= {f"{name}/{file}": data for file, data in _tokenizer_files(folder / name).items()}
            index[name] = ["transformers", "CLIPTokenizer"]
    preprocessor = folder / "feature_extractor" / "preprocessor_config.json"
    if class_in(index, "feature_extractor") and preprocessor.is_file():
        # transformers 5 no longer has CLIPFeatureExtractor, which older pipelines name.
        config = without_local_traces(preprocessor.read_json())
        config.pop("feature_extractor_type", None)
        config["image_processor_type"] = "CLIPImageProcessor"
        files["feature_extractor/preprocessor_config.json"] = encode(config)
        index["feature_extractor"] = ["transformers", "CLIPImageProcessor"]
    elif "feature_extractor" in index:
        index["feature_extractor"] = ABSENT
    return files


def licences(folder: Place) -> dict[str, bytes]:
    return {file.path.name: _lines(file) for file in layout.licence_files(folder)}


def _lines(file: Place) -> bytes:
    """The same bytes whether or not git or an editor on Windows has been at the file."""
    return file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _tokenizer_files(folder: Place) -> dict[str, bytes]:
    """The four files that every version of transformers reads. Version 5 saves only two others."""
    config = without_local_traces((folder / "tokenizer_config.json").read_json())
    config["tokenizer_class"] = "CLIPTokenizer"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if (folder / "vocab.json").is_file() or not (folder / "tokenizer.json").is_file():
        vocabulary, merges = (folder / "vocab.json").read_json(), _lines(folder / "merges.txt")
    else:
        vocabulary, merges, added = _split_tokenizer(folder / "tokenizer.json")
        config.setdefault("added_tokens_decoder", added)
    special = folder / "special_tokens_map.json"
    tokens = (
        special.read_json() if special.is_file() else {k: config[k] for k in _SPECIAL_TOKENS if k in config}
    )
    files = {
        "tokenizer_config.json": encode(config),
        "special_tokens_map.json": encode(tokens),
        "vocab.json": json.dumps(vocabulary, separators=(",", ":")).encode(),
        "merges.txt": merges,
    }
    if (folder / "added_tokens.json").is_file():
        files["added_tokens.json"] = encode((folder / "added_tokens.json").read_json())
    return files


def _split_tokenizer(file: Place) -> tuple[Config, bytes, Config]:
    document = file.read_json()
    try:
        pairs = (pair if isinstance(pair, str) else " ".join(pair) for pair in document["model"]["merges"])
        merges = "\n".join(["#version: 0.2", *pairs, ""]).encode()
        added = {str(token.pop("id")): token for token in document.get("added_tokens", ())}
        return dict(document["model"]["vocab"]), merges, added
    except (LookupError, TypeError, ValueError, AttributeError):
        raise SourceError(f"{file} is not a CLIP tokenizer.") from None


def family_of(blueprint: Blueprint) -> str:
    unet = blueprint.configs["unet"]
    if unet.get("addition_embed_type") == "text_time":
        return "sdxl-base" if class_in(blueprint.index, "text_encoder") else "sdxl-refiner"
    if unet.get("use_linear_projection"):
        return "sd21" if blueprint.scheduler.get("prediction_type") == "v_prediction" else "sd21-base"
    return "sd15-inpaint" if unet.get("in_channels") == 9 else "sd15"


def architecture_of(family: str) -> str:
    """The families of one architecture have the same tensors, but for an inpainting UNet's first."""
    return family if family.startswith("sdxl") else family[:3]
