"""registry.yaml: where to publish, which recipes, and the aliases of each model."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ValidationInfo

from publisher.recipe import fields
from publisher.recipe.document import Document, read_document
from publisher.recipe.loader import load_recipes
from publisher.recipe.names import choices_hint, name_problem
from publisher.recipe.spec import Recipe
from publisher.recipe.validation import PlacedProblem, WrittenMapping, refuse, validate

CATALOG_FILE = "registry.yaml"
_HUB = "hf://"


def _destination(given: str, info: ValidationInfo) -> str:
    assert isinstance(info.context, Path)
    if given.lower().startswith(_HUB):
        namespace = given[len(_HUB) :].removesuffix("/")
        if problem := name_problem(namespace):
            raise ValueError(f"must be hf://NAMESPACE, with a user or an organisation alone: {problem}.")
        return _HUB + namespace
    if "://" in given or given.lower().startswith("hf:"):
        raise ValueError("must be a folder or hf://NAMESPACE.")
    return str(fields.local_path(given, info.context))


def _recipe_files(given: str, info: ValidationInfo) -> list[Path]:
    assert isinstance(info.context, Path)
    path = fields.local_path(given, info.context)
    if path.is_file():
        return [path]
    # Relative to root_dir, so that brackets in the catalogue's own folder are no pattern.
    matches = glob.glob(given.replace("\\", "/"), root_dir=info.context)  # noqa: PTH207
    if files := sorted(file for match in matches if (file := info.context / match).is_file()):
        return files
    raise ValueError(f"no file matches {path}. Name a recipe, or a pattern such as recipes/*.yaml.")


class WrittenCatalog(WrittenMapping):
    """The catalogue of a registry."""

    destination: Annotated[fields.Word, AfterValidator(_destination)] | None = None
    """A folder, relative to this file, or hf://NAMESPACE. Default: the folder `registry`."""
    visibility: Annotated[str, *fields.one_of(("private", "public"))] = "private"
    """Of the Hub repositories that publishing creates."""
    recipes: fields.Several[Annotated[fields.Word, AfterValidator(_recipe_files)]] = []
    """Recipe files, or patterns such as recipes/*.yaml."""
    aliases: dict[fields.Name, dict[fields.Tag, fields.Tag]] = {}
    """For each model, other names for its variants. `default` is what a pull with no tag gets."""
    publisher_url: fields.PublicUrl | None = None
    """The address of publisher's git repository, from which the cards tell people to install it."""


@dataclass(frozen=True)
class Catalog:
    """`destination` is hf://NAMESPACE or an absolute folder. `aliases` is model -> alias -> variant."""

    destination: str
    visibility: Literal["private", "public"]
    recipes: tuple[Path, ...]
    aliases: dict[str, dict[str, str]]
    publisher_url: str | None
    document: Document = field(repr=False, compare=False)

    def load_recipes(self) -> list[Recipe]:
        """All the listed recipes, with the aliases checked against them."""
        recipes = load_recipes(self.recipes)
        names = [recipe.name for recipe in recipes]
        unknown: list[PlacedProblem] = [
            (("aliases", model), f"no listed recipe has this name. {choices_hint(model, names)}")
            for model in self.aliases
            if model not in names
        ]
        refuse(self.document, [*unknown, *(found for recipe in recipes for found in self._misfits(recipe))])
        return recipes

    def aliases_of(self, recipe: Recipe) -> dict[str, str]:
        """One model's aliases, checked against its variants."""
        refuse(self.document, self._misfits(recipe))
        return self.aliases.get(recipe.name, {})

    def _misfits(self, recipe: Recipe) -> Iterator[PlacedProblem]:
        taken = {tag.lower() for tag in recipe.variants}
        for alias, tag in self.aliases.get(recipe.name, {}).items():
            place = ("aliases", recipe.name, alias)
            if alias.lower() in taken:
                yield place, "a variant or another alias has this name already."
            taken.add(alias.lower())
            if tag not in recipe.variants:
                yield place, f"{recipe.name} has no variant {tag}. {choices_hint(tag, recipe.variants)}"


def is_catalog(path: Path) -> bool:
    """Whether a file that was given in place of a recipe is a catalogue, such as registry-full.yaml."""
    if path.name == CATALOG_FILE:
        return True
    data = read_document(path).data if path.match("registry-*.yaml") and path.is_file() else None
    return isinstance(data, dict) and "source" not in data


def load_catalog(path: str | PathLike[str] = CATALOG_FILE) -> Catalog:
    """Reads the catalogue alone; `Catalog.load_recipes` reads what it lists."""
    document = read_document(Path(path))
    written = validate(WrittenCatalog, document)
    return Catalog(
        destination=written.destination or str(Path(path).resolve().parent / "registry"),
        visibility="public" if written.visibility == "public" else "private",
        recipes=tuple(dict.fromkeys(Path(file) for files in written.recipes for file in files)),
        aliases=written.aliases,
        publisher_url=written.publisher_url,
        document=document,
    )
