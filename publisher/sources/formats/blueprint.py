"""All of a pipeline but its weights: its index, configs, scheduler, tokenizers and licence."""

import re
from dataclasses import dataclass, field

from publisher import events
from publisher.checkpoint import SCHEDULER_FILE
from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF
from publisher.sources.formats import tokenizer_files
from publisher.sources.formats.config_fields import FeatureExtractorFields, require_valid
from publisher.sources.formats.config_files import Config, encode, read_config, read_network_config, read_text
from publisher.sources.formats.fitting import require_fitting_networks, require_fitting_tokenizers
from publisher.sources.formats.pipeline_index import ABSENT, CLASSES, class_in, read_index
from publisher.sources.formats.scheduler_config import read_scheduler
from publisher.sources.formats.tokenizer_files import Tokenizer
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

FEATURE_EXTRACTOR_FILE = "feature_extractor/preprocessor_config.json"


@dataclass
class Blueprint:
    """`configs` has one for each network that `index` names, and `tokenizers` one for each text encoder.

    `files` are carried into the artifact as they are. `originals` and `notes` are as in a Checkpoint.
    """

    index: Config
    scheduler: Config
    configs: dict[str, Config] = field(default_factory=dict)
    tokenizers: dict[str, Tokenizer] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    originals: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def all_files(self) -> dict[str, bytes]:
        files = self.files | {SCHEDULER_FILE: encode(self.scheduler)}
        for folder, tokenizer in self.tokenizers.items():
            files |= {f"{folder}/{name}": data for name, data in tokenizer.files().items()}
        return files


def read_small_files(folder: Place) -> Blueprint:
    """A blueprint that still lacks its networks' configs."""
    index, notes = read_index(folder)
    scheduler, repairs = read_scheduler(folder / SCHEDULER_FILE, class_in(index, "scheduler"))
    blueprint = Blueprint(index, scheduler, files=licences(folder), notes=notes + repairs)
    if not repairs:
        stored = (folder / SCHEDULER_FILE).read_json() | {"_class_name": scheduler["_class_name"]}
        blueprint.originals[SCHEDULER_FILE] = encode(stored)
    for encoder, name in TOKENIZER_OF.items():
        # An index may list a text encoder and not its tokenizer.
        if class_in(index, name) or class_in(index, encoder):
            blueprint.tokenizers[name] = tokenizer_files.read_tokenizer(folder / name)
            originals = tokenizer_files.original_files(folder / name)
            blueprint.originals |= {f"{name}/{file}": data for file, data in originals.items()}
            index[name] = ["transformers", "CLIPTokenizer"]
    preprocessor = folder / FEATURE_EXTRACTOR_FILE
    if (class_in(index, "feature_extractor") or class_in(index, "safety_checker")) and preprocessor.is_file():
        # transformers 5 no longer has CLIPFeatureExtractor, which older pipelines name.
        config = read_config(preprocessor)
        require_valid(FeatureExtractorFields, config, str(preprocessor))
        config.pop("feature_extractor_type", None)
        blueprint.files[FEATURE_EXTRACTOR_FILE] = encode(
            config | {"image_processor_type": "CLIPImageProcessor"}
        )
        index["feature_extractor"] = ["transformers", "CLIPImageProcessor"]
    elif "feature_extractor" in index:
        index["feature_extractor"] = ABSENT
    return blueprint


def read_blueprint(folder: Place, *, safety_checker: bool) -> Blueprint:
    blueprint = read_small_files(folder)
    for name in model_files.NETWORKS:
        class_name = class_in(blueprint.index, name)
        if class_name is None or (name == "safety_checker" and not safety_checker):
            continue
        if class_name not in CLASSES[name]:
            raise SourceError(
                f"The {name} of {folder} is a {class_name[:100]}, by its {model_files.INDEX}; "
                f"only {CLASSES[name][0]} is supported."
            )
        if name == "safety_checker":
            _require_safety_files(blueprint, folder)
        blueprint.configs[name] = read_network_config(folder / name / model_files.CONFIG, name)
    _repair_sample_size(blueprint)
    require_fitting_networks(blueprint.index, blueprint.configs, folder)
    fit_tokenizers(blueprint, folder)
    return blueprint


def _require_safety_files(blueprint: Blueprint, folder: Place) -> None:
    has_folder = bool((folder / "safety_checker").children())
    if not has_folder or FEATURE_EXTRACTOR_FILE not in blueprint.files:
        raise SourceError(
            f"{folder} lists a safety checker and lacks its "
            f"{FEATURE_EXTRACTOR_FILE if has_folder else 'folder'}. "
            "Restore it, or set `safety_checker: false` in the recipe."
        )


def _repair_sample_size(blueprint: Blueprint) -> None:
    """diffusers before 0.9 saved 32 for models of 64 latents. Its pipelines correct that as they load one."""
    unet = blueprint.configs["unet"]
    is_old = re.match(r"0\.[0-8]\.", str(unet.get("_diffusers_version")))
    size = unet.get("sample_size")
    if is_old and isinstance(size, int) and size < 64 and "XL" not in blueprint.index["_class_name"]:
        unet["sample_size"] = 64
        blueprint.notes.append(f"The UNet's sample_size is 64, where an old diffusers saved {size}.")


def fit_tokenizers(blueprint: Blueprint, folder: Place) -> None:
    """Keep each tokenizer to the positions and the tokens that its text encoder has."""
    for encoder, name in TOKENIZER_OF.items():
        if encoder not in blueprint.configs:
            continue
        tokenizer, config = blueprint.tokenizers[name], blueprint.configs[encoder]
        positions, rows = config.get("max_position_embeddings", 77), config.get("vocab_size", 49408)
        # transformers saves 1e30 for a length that it does not know.
        tokenizer.config["model_max_length"] = int(
            min(tokenizer.config.get("model_max_length") or positions, positions)
        )
        if unlearnt := [token["content"] for number, token in tokenizer.added.items() if number >= rows]:
            tokenizer.added = {number: token for number, token in tokenizer.added.items() if number < rows}
            blueprint.notes.append(
                f"{name} lists tokens for which {encoder} has no weights, and they are left out: "
                f"{', '.join(unlearnt[:10])}."
            )
    require_fitting_tokenizers(blueprint.tokenizers, blueprint.configs, folder)


def licences(folder: Place) -> dict[str, bytes]:
    """Text has the same bytes from every system. A PDF, or text in UTF-16, stays as it is."""
    files = {file: file.read_bytes() for file in model_files.licence_files(folder)}
    for file in folder.children():
        if (
            file not in files
            and re.match(r"licen[cs]e|notice", file.path.name, re.IGNORECASE)
            and file.is_file()
        ):
            events.notice(f"{file} is not published. If it is the model's licence, name it LICENSE.")
    return {
        file.path.name: data if file.path.suffix.lower() == ".pdf" or b"\0" in data else read_text(file)
        for file, data in files.items()
    }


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
