"""What a single file with a transformer is: its family, and whether a config describes it."""

import re

from publisher.errors import SourceError
from publisher.families.known import FAMILIES, FAMILY_BY_SHA256, recognise
from publisher.families.slots import TRANSFORMER
from publisher.recipe.spec import Source
from publisher.schedulers import Config
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files

# Models that have a supported class and do another job, by a field that their tensors imply.
_UNSUPPORTED = {
    ("FluxTransformer2DModel", "in_channels", 384): "FLUX.1 Fill",
    ("FluxTransformer2DModel", "in_channels", 128): "FLUX.1 Canny or Depth",
    ("Flux2Transformer2DModel", "joint_attention_dim", 15360): "FLUX.2 dev",
}
_GUIDANCE = "guidance_embeds"


def _implied_config(file: SingleFile, *, is_named: bool) -> Config:
    """`is_named` says that the recipe names the family, which overrules the file's name."""
    config = file.transformer_config
    assert config is not None
    titles = [
        title
        for (class_name, field, value), title in _UNSUPPORTED.items()
        if class_name == config["_class_name"] and config[field] == value
    ]
    if titles or config.get("siglip_feat_dim"):
        raise SourceError(
            f"{file.place} is {titles[0] if titles else 'Z-Image Omni'}, which is not supported."
        )
    if not is_named and any(
        re.search("flux.*kontext", name.lower()) for name in model_files.own_names(file.place)
    ):
        raise SourceError(
            f"{file.place} is FLUX.1 Kontext, by its name, and its editing is not supported. To draw from "
            "text with it, set `family: flux1-dev` under `source`."
        )
    return config


def detect_family(file: SingleFile, source: Source) -> str:
    """The recipe may name a family with a stricter licence than the tensors show, and never a freer one."""
    found = recognise(_implied_config(file, is_named=bool(source.family)))
    named = FAMILIES[source.family or found.name]
    is_stricter = named.is_non_commercial and file.place.sha256() not in found.files
    if named != found and not (is_stricter and named.architecture == found.architecture):
        raise SourceError(
            f"{file.place} has the tensors of {found.title}, not {named.name}. Correct `family`."
        )
    return named.name


def fit_transformer(file: SingleFile, blueprint: Blueprint, source: Source, owner: str) -> None:
    """Refuse a file that the blueprint's transformer does not describe. `owner` says whose that is."""
    implied, family = _implied_config(file, is_named=bool(source.family)), blueprint.family()
    found = recognise(implied)
    if implied["_class_name"] != blueprint.class_of(blueprint.denoiser):
        raise SourceError(f"{file.place} is {found.architecture.title}, and {owner} is {family.title}.")
    is_other = FAMILY_BY_SHA256.get(file.place.sha256(), family.name) != family.name
    if _GUIDANCE in (family.marks or ()) and not is_other:
        # Some fine-tunes of FLUX.1 dev have lost these layers, and not its licence.
        blueprint.named_family = blueprint.named_family or family.name
        blueprint.configs[TRANSFORMER.name][_GUIDANCE] = implied[_GUIDANCE]
    settings = blueprint.settings(TRANSFORMER.name)
    for field, value in implied.items():
        if field == "_class_name" or (value or None) == (getattr(settings, field) or None):
            continue
        if found != family:
            raise SourceError(
                f"{file.place} is {found.title}, and {owner} is {family.title}. Use the file as `source`, "
                "with the configs of its own family."
            )
        raise SourceError(
            f"The transformer of {file.place} has {field} {value}, and that of {owner} has "
            f"{getattr(settings, field)}. Name a diffusers folder that describes this model in `config`."
        )
