import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from publisher.cli.main import main
from publisher.families.known import FAMILIES
from publisher.recipe import shipped
from publisher.recipe.catalog import load_catalog
from publisher.recipe.loader import load_recipe, load_recipes

ROOT = Path(__file__).parents[2]


def committed_schema(kind):
    return json.loads((ROOT / "docs" / f"{kind}.schema.json").read_text())


def test_shipped_recipes_load_and_are_pinned():
    for recipe in load_recipes(shipped.FOLDER / f"{name}.yaml" for name in shipped.names()):
        assert len(recipe.source.revision or "") == 40 or recipe.source.sha256, recipe.name


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_family_has_a_recipe_with_its_pin_and_the_old_directml_opsets(family):
    recipe = load_recipe(shipped.FOLDER / f"{family.name}.yaml")
    assert (recipe.source.repo, recipe.source.revision) == (family.repo, family.revision)
    assert recipe.license == family.license
    assert {14, 15} <= {variant.opset for variant in recipe.variants.values() if variant.target == "directml"}


@pytest.mark.parametrize(
    ("name", "count"), [("registry.yaml", 4), ("registry-full.yaml", len(shipped.names()))]
)
def test_the_catalogues_give_each_model_a_default(name, count):
    catalog = load_catalog(ROOT / name)
    recipes = catalog.load_recipes()
    assert len(recipes) == count
    assert all("default" in catalog.aliases_of(recipe) for recipe in recipes)


@pytest.mark.parametrize("kind", ["recipe", "registry"])
def test_the_committed_schema_is_current(kind):
    printed = json.loads(CliRunner().invoke(main, ["schema", kind]).stdout)
    assert printed == committed_schema(kind), "run `make docs`"


def test_the_schemas_accept_the_shipped_files_and_refuse_mistakes():
    jsonschema.validate(yaml.safe_load((ROOT / "registry.yaml").read_text()), committed_schema("registry"))
    validator = jsonschema.Draft202012Validator(committed_schema("recipe"))
    for name in shipped.names():
        validator.validate(yaml.safe_load(shipped.text(name)))
    recipe = yaml.safe_load(shipped.text("sd15"))
    for mistake in (
        {"licence": "mit"},
        {"variants": {"a": {"target": "gpu"}}},
        {"matrix": {"size": ["big"]}},
    ):
        assert not validator.is_valid(recipe | mistake)
