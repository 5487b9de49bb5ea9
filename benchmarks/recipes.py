"""The recipe that a benchmark builds."""

import json
from pathlib import Path


def write_recipe(folder: Path, source: dict, variants: dict) -> Path:
    path = folder / "recipe.yaml"
    path.write_text(json.dumps({"name": "bench", "license": "mit", "source": source, "variants": variants}))
    return path
