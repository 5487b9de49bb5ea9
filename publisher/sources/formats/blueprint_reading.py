"""Reads a blueprint from a pipeline's folder, and repairs what diffusers would."""

import re

from publisher import events
from publisher.checkpoint import SCHEDULER_FILE
from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF
from publisher.families.family import Pipelines
from publisher.families.known import pipelines_of
from publisher.families.slots import QWEN3, SAFETY_CHECKER, SLOTS, TOKENIZER_CLASS
from publisher.networks.config_fields import require_valid
from publisher.schedulers import Config
from publisher.sources.formats import tokenizer_files
from publisher.sources.formats.blueprint import FEATURE_EXTRACTOR_FILE, Blueprint
from publisher.sources.formats.config_files import encode, read_config, read_network_config, read_text
from publisher.sources.formats.fitting import require_fitting_networks, require_fitting_tokenizers
from publisher.sources.formats.pipeline_fields import FeatureExtractorFields
from publisher.sources.formats.pipeline_index import ABSENT, class_in, read_index
from publisher.sources.formats.scheduler_config import read_scheduler
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place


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
        classes = blueprint.pipelines.classes.get(encoder)
        if classes and (class_in(index, name) or class_in(index, encoder)):
            read_tokenizer_into(blueprint, name, folder / name, TOKENIZER_CLASS[classes[0]])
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


def read_tokenizer_into(blueprint: Blueprint, name: str, folder: Place, class_name: str) -> None:
    """Make the tokenizer in the folder the blueprint's one of this name."""
    blueprint.tokenizers[name] = tokenizer_files.read_tokenizer(folder, class_name)
    others = {path: data for path, data in blueprint.originals.items() if not path.startswith(f"{name}/")}
    originals = tokenizer_files.original_files(folder, blueprint.tokenizers[name])
    blueprint.originals = others | {f"{name}/{file}": data for file, data in originals.items()}
    blueprint.index[name] = ["transformers", class_name]


def read_slot_config(file: Place, class_name: str, pipelines: Pipelines) -> Config:
    """A network's checked config. Qwen3's is told which of its layers these pipelines read."""
    ours = {"read_layers": list(pipelines.text_layers)} if class_name in QWEN3 else {}
    return read_network_config(file, class_name, **ours)


def _listed_networks(folder: Place, *, safety_checker: bool) -> dict[str, str]:
    """The class of each network that the index lists, if it is one that the pipeline can take."""
    index, _ = read_index(folder)
    pipelines = pipelines_of(index["_class_name"])
    assert pipelines is not None
    listed = {}
    for name, slot in SLOTS.items():
        class_name = class_in(index, name)
        if class_name is None or (slot is SAFETY_CHECKER and not safety_checker):
            continue
        if not (classes := pipelines.classes.get(name)):
            raise SourceError(
                f"{folder / model_files.INDEX} has a wrong _class_name: it lists a {name}, and a "
                f"{index['_class_name']} has none."
            )
        if class_name not in classes:
            raise SourceError(
                f"The {name} of {folder} is a {class_name[:100]}, by its {model_files.INDEX}; "
                f"only {' or '.join(classes)} is supported."
            )
        listed[name] = class_name
    return listed


def read_blueprint(folder: Place, *, safety_checker: bool) -> Blueprint:
    listed = _listed_networks(folder, safety_checker=safety_checker)
    blueprint = read_small_files(folder)
    for name, class_name in listed.items():
        if name == SAFETY_CHECKER.name:
            _require_safety_files(blueprint, folder)
        blueprint.configs[name] = read_slot_config(
            folder / name / model_files.CONFIG, class_name, blueprint.pipelines
        )
    _repair_sample_size(blueprint)
    require_fitting_networks(blueprint, folder)
    if blueprint.task == "editing":
        # diffusers' converter names the plain pipeline, which cannot run such a UNet.
        blueprint.index["_class_name"] = blueprint.pipelines.by_task["editing"]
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
    unet = blueprint.configs[blueprint.denoiser]
    is_old = re.match(r"0\.[0-8]\.", str(unet.get("_diffusers_version")))
    size = unet.get("sample_size")
    if is_old and isinstance(size, int) and size < 64 and blueprint.pipelines.repairs_scheduler:
        unet["sample_size"] = 64
        blueprint.notes.append(f"The UNet's sample_size is 64, where an old diffusers saved {size}.")


def fit_tokenizers(blueprint: Blueprint, folder: Place) -> None:
    """Keep each tokenizer to the positions and the tokens that its text encoder has."""
    for encoder, name in TOKENIZER_OF.items():
        if encoder not in blueprint.configs:
            continue
        tokenizer, config = blueprint.tokenizers[name], blueprint.settings(encoder)
        positions, rows = config.prompt_length, config.vocab_size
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
    require_fitting_tokenizers(blueprint, folder)


def licence_content(file: Place) -> bytes:
    """Text has the same bytes from every system. A PDF, or text in UTF-16, stays as it is."""
    data = file.read_bytes()
    return data if file.path.suffix.lower() == ".pdf" or b"\0" in data else read_text(file)


def licences(folder: Place) -> dict[str, bytes]:
    files = model_files.licence_files(folder)
    for file in folder.children():
        if (
            file not in files
            and re.match(r"licen[cs]e|notice", file.path.name, re.IGNORECASE)
            and file.is_file()
        ):
            events.notice(f"{file} is not published. If it is the model's licence, name it LICENSE.")
    return {file.path.name: licence_content(file) for file in files}
