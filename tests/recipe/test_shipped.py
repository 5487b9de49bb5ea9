import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from publisher.artifact.manifest import STATED_FIELDS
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


# The families with no official file here are only recognised, so that their licences are.
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.files])
def test_each_family_has_a_recipe_with_its_pin_licence_and_settings(name):
    family, recipe = FAMILIES[name], load_recipe(shipped.FOLDER / f"{name}.yaml")
    assert (recipe.source.repo, recipe.source.revision) == (family.repo, family.revision)
    assert recipe.model_dump(include=STATED_FIELDS - {"base_model"}) == {
        field: getattr(family, field) for field in STATED_FIELDS - {"base_model"}
    }
    if family.sampling:
        assert recipe.sampling.given() == {
            "steps": family.sampling.steps,
            "guidance": family.sampling.guidance,
        }
    else:
        assert {14, 15} <= {each.opset for each in recipe.variants.values() if each.target == "directml"}


def test_gated_sources_are_in_a_catalogue_of_their_own():
    gated = {family.repo for family in FAMILIES.values() if family.is_gated}
    full, own = (load_catalog(ROOT / f"registry-{name}.yaml") for name in ("full", "gated"))
    assert sorted(path.stem for path in (*full.recipes, *own.recipes)) == shipped.names()
    assert {recipe.source.repo for recipe in own.load_recipes()} <= gated
    for catalog in (full, load_catalog(ROOT / "registry.yaml")):
        assert gated.isdisjoint(recipe.source.repo for recipe in catalog.load_recipes())


@pytest.mark.parametrize(
    ("name", "count"), [("registry.yaml", 4), ("registry-full.yaml", 22), ("registry-gated.yaml", 4)]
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
