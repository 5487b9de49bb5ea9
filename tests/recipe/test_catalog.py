import pytest

from publisher.errors import RecipeError
from publisher.recipe.catalog import load_catalog


@pytest.fixture
def catalog(tmp_path):
    folder = tmp_path.resolve() / "models [new]"
    (folder / "recipes").mkdir(parents=True)
    for name in "ab":
        (folder / "recipes" / f"{name}.yaml").write_text(f"name: {name}\nlicense: mit\nsource: {{repo: x/y}}")

    def catalog(text):
        (folder / "registry.yaml").write_text(text)
        return load_catalog(folder / "registry.yaml")

    catalog.folder = folder
    return catalog


def test_the_defaults_upload_nothing_and_show_nothing(catalog):
    loaded = catalog("")
    assert (loaded.destination, loaded.visibility) == (str(catalog.folder / "registry"), "private")


def test_paths_and_patterns_start_at_the_catalogue(catalog):
    loaded = catalog(
        "destination: out\nrecipes: [recipes/b.yaml, recipes/*.yaml]\naliases: {a: {default: fp32-cpu}}"
    )
    recipes = loaded.load_recipes()
    assert loaded.destination == str(catalog.folder / "out")
    assert [(recipe.name, loaded.aliases_of(recipe)) for recipe in recipes] == [
        ("b", {}),
        ("a", {"default": "fp32-cpu"}),
    ]


def test_a_public_hub_namespace(catalog):
    loaded = catalog("destination: hf://acme/\nvisibility: Public")
    assert (loaded.destination, loaded.visibility) == ("hf://acme", "public")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("destination: hf://acme/model", "hf://NAMESPACE"),
        ("destination: https://huggingface.co/acme", "a folder or hf://NAMESPACE"),
        ("visibility: yes", "Choose from: private, public"),
        ("aliases: {c: {default: fp32-cpu}}", "no listed recipe has this name"),
        ("aliases: {a: {default: fp16-cpu}}", "Did you mean fp32-cpu"),
        ("aliases: {a: {FP32-cpu: fp32-cpu}}", "has this name already"),
        ("aliases: {a: {main: fp32-cpu}}", "not a usable name"),
    ],
)
def test_a_mistake_is_named_on_its_line(catalog, line, cause):
    with pytest.raises(RecipeError, match=f"registry.yaml:2: .*{cause}"):
        catalog(f"recipes: recipes/*.yaml\n{line}").load_recipes()


def test_a_recipe_that_is_not_there(catalog):
    with pytest.raises(RecipeError, match=r"registry\.yaml:3: recipes\[1\]: no file matches"):
        catalog("recipes:\n- recipes/a.yaml\n- recipes/c.yaml")
