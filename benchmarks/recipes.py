"""The recipe that a benchmark builds."""

import json
from pathlib import Path


def write_recipe(folder: Path, source: dict, variants: dict, **fields) -> Path:
    path = folder / "recipe.yaml"
    recipe = fields | {"name": "bench", "license": "mit", "source": source, "variants": variants}
    path.write_text(json.dumps(recipe))
    return path
