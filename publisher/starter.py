"""Writing a first recipe: a starter, a shipped one, or one that fits a checkpoint."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import yaml
from pydantic import ValidationError

from publisher.cache import key_of
from publisher.errors import RecipeError, require_extra
from publisher.families.family import Family
from publisher.families.known import FAMILIES
from publisher.families.slots import TRANSFORMER
from publisher.recipe import as_written, names, shipped, vocabulary
from publisher.recipe.loader import recipes_in
from publisher.recipe.spec import Location, Source
from publisher.sources.locations.links import file_name_of
from publisher.sources.locations.model_files import WEIGHT_SUFFIXES

if TYPE_CHECKING:
    from publisher.sources.survey import Survey

_HUB_LINK = re.compile(
    r"(?:hf://|(?:https://)?(?:huggingface\.co|hf\.co)/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?]+))?(?:/(?P<file>[^?]*))?(?:\?.*)?"
)
# The names that libraries and sites give to any model.
_NAMELESS = re.compile(r"download|(diffusion-pytorch-)?model(-index|-fp16)?|[0-9a-f]{40}")
_VARIANTS = """\
variants:  # each key is a tag that people pull
  fp32-cpu: {precision: fp32, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  fp16-directml: {precision: fp16, target: directml}
"""
# A transformer is too large for fp32 weights.
_TRANSFORMER_VARIANTS = """\
variants:  # each key is a tag that people pull
  int4-cpu: {precision: fp32, weights: int4, target: cpu}
  fp16-cuda: {precision: fp16, target: cuda}
  int4-directml: {precision: fp16, weights: int4, target: directml}
"""
_CHANGES = """\
# vae: {repo: stabilityai/sd-vae-ft-mse}
# loras: [{path: style.safetensors, scale: 0.8}]
# clip_skip: 2
# embeddings: [{path: zork.pt}]
# scheduler: dpm++
# sampling: {steps: 25, guidance: 7, sigmas: karras}
"""


@dataclass(frozen=True)
class RecipeDraft:
    """A recipe's text, and the name of its file unless the user chooses one."""

    file_name: str
    text: str


def starter_recipe() -> RecipeDraft:
    family = FAMILIES["sd15"]
    return RecipeDraft(
        "recipe.yaml",
        f"name: my-model-onnx  # also the repository's name\nlicense: {family.license}\n"
        "source:  # a Hub `repo`, a local `path`, or a `url` with its `sha256`\n"
        f"  repo: {family.repo}\n  revision: {family.revision}\n{_CHANGES}{_VARIANTS}",
    )


def draft_recipe(what: str | None, folder: Path, options: Mapping[str, str]) -> RecipeDraft:
    """`folder` is where the recipe will lie. `options` are further fields of `source`."""
    if what is None or what in shipped.names():
        if options:
            raise RecipeError(
                f"--{min(options)} describes a checkpoint: name its file, folder or repository."
            )
        return RecipeDraft(f"{what}.yaml", shipped.text(what)) if what else starter_recipe()
    require_extra("build", "numpy", "ml_dtypes")
    from publisher.sources.formats.detection import UndecidedFamilyError
    from publisher.sources.survey import survey

    try:
        found = survey(_source_of(what, options))
    except UndecidedFamilyError as error:
        raise RecipeError(error.asking("Run this again with", "--family {}")) from None
    name = _name_of(found.source, folder)
    return RecipeDraft(f"{name}.yaml", _text_of(found, name, folder))


def _source_of(what: str, options: Mapping[str, str]) -> Source:
    """Checked as a recipe's `source` is, so that what is written will load."""
    link = _HUB_LINK.fullmatch(what)
    if os.path.exists(what):  # noqa: PTH110 (Path.exists raises on a long link)
        fields = {"path": what}
    elif link and not link["repo"].lower().endswith(WEIGHT_SUFFIXES):
        fields = {key: unquote(value) for key, value in link.groupdict().items() if value}
    elif "://" in what:
        fields = {"url": what}
        if "sha256" not in options:
            raise RecipeError("A link needs --sha256, since what it serves can change.")
    else:
        raise RecipeError(
            f"{what} is no file, folder, Hub repository or shipped recipe. "
            + names.choices_hint(what, shipped.names())
        )
    try:
        written = as_written.WrittenSource.model_validate({**fields, **options}, context=Path.cwd())
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        raise RecipeError(f"{'.'.join(map(str, problem['loc'])) or 'source'}: {cause}") from None
    return Source(**dict(written))


def _name_of(source: Source, folder: Path) -> str:
    """A name that tells this model from others, since two of one name become releases of one model."""
    given = source.file or source.repo or (source.path.as_posix() if source.path else source.url) or ""
    path = PurePosixPath(file_name_of(given) if source.url else given)
    stem = path.stem if path.suffix.lower() in (*WEIGHT_SUFFIXES, ".zip", ".json") else path.name
    plain = "".join(char for char in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(char))
    words = "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)*", plain.lower())).removesuffix("-onnx")
    name = words[:70].strip("-.")
    is_whole = plain.isascii() and name == words and names.is_name(name)
    if not is_whole or _NAMELESS.fullmatch(name) or _is_taken(f"{name}-onnx", source, folder):
        identity = source.sha256 or (source.repo, unicodedata.normalize("NFC", given))
        name = f"{name if names.is_name(name) else 'model'}-{key_of(identity)[:6]}"
    # With the ending, web UIs do not take the recipe for the config of a checkpoint beside it.
    return f"{name}-onnx"


def _is_taken(name: str, source: Source, folder: Path) -> bool:
    """Whether a recipe in the folder has this name for another model."""

    def place(location: Location) -> tuple[object, ...]:
        return location.repo, location.file, location.path, location.url

    return any(
        recipe.name.lower() == name
        and place(source) not in map(place, filter(None, (recipe.source, recipe.unet)))
        for recipe in recipes_in(folder).values()
    )


def _from(folder: Path, path: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder.resolve())).as_posix()
    except ValueError:  # On another drive.
        return path.as_posix()


def _yaml(**fields: Any) -> str:
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=4096)


def _text_of(found: "Survey", name: str, folder: Path) -> str:
    family = FAMILIES[found.family] if found.family else None
    source = {
        key: _from(folder, value) if isinstance(value, Path) else value
        for key, value in found.source
        if value
    }
    text = f"# {family.title if family else 'A VAE'}\n" + _yaml(name=name)
    if family and family.license_name:
        # Such a licence binds every model that is made from the family's, whatever its own page says.
        text += _yaml(
            license=family.license, license_name=family.license_name, license_link=family.license_link
        )
    elif found.license in vocabulary.LICENSES:
        text += _yaml(license=found.license)
    elif family and not found.license:
        text += f"license: {family.license}  # the base model's: check that it is this model's too\n"
    else:
        text += "license: unknown  # look it up before you publish\n"
    if family and not found.has_text_encoder:
        return text + _text_of_lone_unet(found, family, source) + _text_of_settings(found) + _VARIANTS
    text += _yaml(source=source)
    if family and family.architecture.pipelines.matches_flow:
        text += _text_of_lent_networks(found, family) if found.borrows else ""
        return text + _text_of_settings(found) + _TRANSFORMER_VARIANTS
    if found.has_ema:
        text += "  # ema: true  # the file also has EMA weights\n"
    if family and not found.has_vae:
        donor = family.architecture.latent_space.repo.rpartition("/")[2]
        text += "# The file has no VAE.\n" + _yaml(vae=yaml.safe_load(shipped.text(donor))["source"])
    return text + _text_of_settings(found) + _VARIANTS


def _text_of_lone_unet(found: "Survey", family: Family, source: dict[str, Any]) -> str:
    """The family's base model supplies all else, or the folder that was named for its configs."""
    unet = {key: source.pop(key) for key in Location.model_fields if key in source}
    base = (
        {"path": source.pop("config")}
        if "config" in source
        else {"repo": family.repo, "revision": family.revision}
    )
    source.pop("family", None)
    text = "# The file has no text encoder, so it goes with a base model.\n" + _yaml(
        source=base | source, unet=unet
    )
    return text + (_yaml(vae=dict(unet)) if found.has_vae else "")


def _text_of_lent_networks(found: "Survey", family: Family) -> str:
    lender = "`config`" if found.source.config else family.repo
    names = (name for name in family.architecture.networks if name != TRANSFORMER.name)
    return f"# What the file lacks comes from {lender}, unless you name your own:\n" + "".join(
        f"# {name}: {{path: FILE}}\n" for name in names
    )


def _text_of_settings(found: "Survey") -> str:
    reason = f"# {' '.join(found.reason.split())}\n" if found.reason and found.reason.isprintable() else ""
    return reason + _yaml(**found.settings) if found.settings else ""
