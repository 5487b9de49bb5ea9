"""From what the user named to the recipes, variants and registry of a run."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from publisher.errors import RecipeError
from publisher.recipe.catalog import CATALOG_FILE, Catalog, is_catalog, load_catalog
from publisher.recipe.loader import load_recipes, select_variants
from publisher.recipe.names import choices_hint
from publisher.recipe.spec import Recipe
from publisher.registry.interface import Registry
from publisher.registry.overview import update_overview
from publisher.registry.reference import DEFAULT_FOLDER, HUB, Destination, open_registry
from publisher.registry.repository import Repository

Recipes = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class SelectedModel:
    """`aliases` is None for a recipe that no catalogue lists, which leaves the published ones alone.

    `named` are the `tags` that were asked for by their whole names. `is_chosen_public` says that
    `--public` was given with this recipe by name, which a restricted model needs.
    """

    file: Path
    recipe: Recipe
    tags: list[str]
    aliases: dict[str, str] | None
    repository: Repository
    public: bool
    named: frozenset[str]
    is_chosen_public: bool = False

    def update_overview(self, *, replace_card: bool = False, dry_run: bool = False) -> bool:
        return update_overview(
            self.repository, self.aliases, card=self.recipe.card, replace_card=replace_card, dry_run=dry_run
        )


@dataclass(frozen=True)
class Selection:
    registry: Registry
    models: list[SelectedModel]


def load_selection(
    recipes: Recipes = (),
    to: Destination | None = None,
    variants: str | Sequence[str] = (),
    public: bool = False,
) -> Selection:
    """With no recipe, or with a catalogue as the only one, all that the catalogue lists."""
    named = [Path(recipes)] if isinstance(recipes, str | os.PathLike) else [Path(path) for path in recipes]
    if len(named) == 1 and is_catalog(named[0]):
        catalog: Catalog | None = load_catalog(named.pop())
    else:
        catalog = load_catalog() if Path(CATALOG_FILE).is_file() else None
    if named:
        files = list({path.resolve(): path for path in named}.values())
        loaded = load_recipes(files)
    elif catalog and catalog.recipes:
        files, loaded = list(catalog.recipes), catalog.load_recipes()
    else:
        raise RecipeError(f"Name a recipe, or list some in {CATALOG_FILE}. `publisher init` writes a recipe.")

    listed = {path.resolve() for path in catalog.recipes} if catalog else set()
    unlisted = [file for file in files if file.resolve() not in listed]
    registry = open_registry(to if to is not None else _destination(catalog, unlisted))
    # A catalogue's `public` is about its own namespace, not about one that --to puts in its place.
    public_if_listed = (
        catalog is not None
        and catalog.visibility == "public"
        and (
            catalog.destination.lower() == registry.location.lower()
            or not catalog.destination.startswith(HUB)
        )
    )
    wanted = [variants] if isinstance(variants, str) else variants
    selections = _select(loaded, wanted)
    models = []
    for file, recipe, tags in zip(files, loaded, selections, strict=True):
        aliases = catalog.aliases_of(recipe) if catalog and file.resolve() in listed else None
        is_public = public or (public_if_listed and aliases is not None)
        if tags:
            exact = frozenset(tag for tag in tags if tag.lower() in map(str.lower, wanted))
            models.append(
                SelectedModel(
                    file,
                    _with_publisher_url(recipe, catalog),
                    tags,
                    aliases,
                    Repository(registry, recipe.name),
                    is_public,
                    exact,
                    is_chosen_public=public and bool(named),
                )
            )
    return Selection(registry, models)


def _with_publisher_url(recipe: Recipe, catalog: Catalog | None) -> Recipe:
    card = recipe.card.model_copy(update={"publisher_url": catalog and catalog.publisher_url})
    return recipe.model_copy(update={"card": card})


def _destination(catalog: Catalog | None, unlisted: list[Path]) -> str:
    if catalog is None:
        return DEFAULT_FOLDER
    if unlisted and catalog.destination.startswith(HUB):
        # An experiment must not be uploaded merely because it was run beside the catalogue.
        raise RecipeError(
            f"{CATALOG_FILE} publishes to {catalog.destination}, but does not list {unlisted[0]}. "
            f"List it there, or say where it goes: --to {DEFAULT_FOLDER} or --to {catalog.destination}."
        )
    return catalog.destination


def _select(recipes: list[Recipe], wanted: Sequence[str]) -> list[list[str]]:
    """Each recipe's share of the wanted variants. A variant must be in one recipe at least."""
    if len(recipes) == 1 or not wanted:
        return [select_variants(recipe, wanted) for recipe in recipes]
    known = list(dict.fromkeys(tag for recipe in recipes for tag in recipe.variants))
    chosen: set[str] = set()
    for pattern in wanted:
        matches = {tag for tag in known if fnmatchcase(tag.lower(), pattern.lower())}
        if not matches:
            raise RecipeError(f"No recipe has a variant {pattern}. {choices_hint(pattern, known)}")
        chosen |= matches
    return [[tag for tag in recipe.variants if tag in chosen] for recipe in recipes]
