"""From a recipe file to a resolved recipe."""

from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path

from publisher.errors import RecipeError
from publisher.recipe.as_written import WrittenRecipe
from publisher.recipe.document import read_document
from publisher.recipe.names import choices_hint
from publisher.recipe.spec import Recipe
from publisher.recipe.validation import validate


def load_recipe(path: str | PathLike[str]) -> Recipe:
    """Raises one RecipeError that lists every problem with its line. Touches no network."""
    file = Path(path)
    if not file.is_file():
        found = "is a folder, not a recipe" if file.is_dir() else "does not exist"
        raise RecipeError(f"{file} {found}. Name a recipe's YAML file; `publisher init` writes one.")
    return validate(WrittenRecipe, read_document(file)).resolve()


def load_recipes(paths: Iterable[str | PathLike[str]]) -> list[Recipe]:
    """Reports the problems of all the files at once. A file that is named twice counts once."""
    recipes: list[Recipe] = []
    owners: dict[str, Path] = {}
    failures: list[str] = []
    for path in {Path(path).resolve(): Path(path) for path in paths}.values():
        try:
            recipe = load_recipe(path)
        except RecipeError as error:
            failures.append(str(error))
            continue
        if (owner := owners.setdefault(recipe.name.lower(), path)) != path:
            failures.append(f"{owner} and {path} both have the name {recipe.name}. Give each its own.")
        recipes.append(recipe)
    if failures:
        raise RecipeError("\n".join(failures))
    return recipes


def recipes_in(folder: Path) -> dict[Path, Recipe]:
    """The valid recipes among the YAML files that lie directly in the folder."""
    found = {}
    for file in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
        with suppress(RecipeError, OSError):
            found[file] = load_recipe(file)
    return found


def select_variants(recipe: Recipe, tags: Iterable[str]) -> list[str]:
    """The tags asked for, which may be patterns such as `fp16-*`; all of them if none is."""
    selected: list[str] = []
    for wanted in tags:
        matches = [tag for tag in recipe.variants if fnmatchcase(tag.lower(), wanted.lower())]
        if not matches:
            raise RecipeError(
                f"{recipe.name} has no variant {wanted}. {choices_hint(wanted, recipe.variants)}"
            )
        selected += matches
    return list(dict.fromkeys(selected or recipe.variants))
