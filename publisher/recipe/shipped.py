"""The recipes that come with the package."""

from pathlib import Path

from publisher.errors import RecipeError
from publisher.recipe.names import choices_hint

# A wheel carries the repository's recipes/ inside the package; a checkout has it beside the package.
_PACKAGED = Path(__file__).parent / "shipped_recipes"
FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "recipes"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def text(name: str) -> str:
    if name not in names():
        raise RecipeError(f"No shipped recipe is called {name}. {choices_hint(name, names())}")
    return (FOLDER / f"{name}.yaml").read_text(encoding="utf-8")
