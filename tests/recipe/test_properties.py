"""Whatever the file holds: a clear error or a right result, never a traceback."""

import contextlib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from publisher.errors import RecipeError
from publisher.recipe import as_written, names, shipped, variants
from publisher.recipe.catalog import WrittenCatalog, load_catalog
from publisher.recipe.loader import load_recipe
from publisher.targets.providers import TARGETS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

MODELS = (
    as_written.WrittenRecipe,
    as_written.WrittenSource,
    as_written.WrittenLora,
    as_written.WrittenSample,
    as_written.WrittenCard,
    variants.Matrix,
)
KEYS = sorted({key for model in (*MODELS, WrittenCatalog) for key in model.model_fields})
WORDS = [
    "fp16",
    "cuda",
    "a/b",
    "512",
    "-1",
    "1e400",
    ".",
    "~x",
    "https://[",
    "hf://",
    "\0",
    "9" * 5000,
    "unet.",
]
values = st.recursive(
    st.none() | st.sampled_from(WORDS) | st.text(max_size=8) | st.integers() | st.floats() | st.booleans(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYS, "<<"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes") / "r.yaml"


def read_or_refuse(path, content):
    path.write_bytes(content)
    try:
        recipe = load_recipe(path)
    except RecipeError as error:
        assert f"{path}:" in str(error)
    else:
        assert names.is_name(recipe.name)
        assert recipe.variants
        for tag, variant in recipe.variants.items():
            assert names.is_tag(tag)
            assert variant.opset in TARGETS[variant.target].opsets


@seeded
@given(
    st.sampled_from(["", "source", "vae", "loras", "samples", "card", "matrix"]),
    st.sampled_from(KEYS),
    values,
)
def test_any_value_in_any_field(path, section, key, value):
    recipe = {"name": "demo", "license": "mit", "source": {"repo": "a/b"}}
    (recipe.setdefault(section, {}) if section else recipe)[key] = value
    read_or_refuse(path, yaml.safe_dump(recipe).encode())


@seeded
@given(
    st.lists(
        st.tuples(
            st.integers(0, 1200),
            st.integers(0, 9),
            st.binary(max_size=2) | st.sampled_from([bytes([c]) for c in b"[]{}:,&*!|>'\"\n\t-?#%"]),
        ),
        max_size=3,
    )
)
def test_a_damaged_recipe(path, edits):
    content = shipped.text("sd15").encode()
    for start, length, replacement in edits:
        content = content[:start] + replacement + content[start + length :]
    read_or_refuse(path, content)


@seeded
@given(st.dictionaries(st.sampled_from(list(WrittenCatalog.model_fields)), values))
def test_any_catalogue(path, content):
    path.write_text(yaml.safe_dump(content))
    with contextlib.suppress(RecipeError):
        assert load_catalog(path).visibility in ("private", "public")


@seeded
@given(
    tag=st.from_regex(r"[0-9][0-9a-fx._]{0,8}[0-9]", fullmatch=True).filter(names.is_tag),
    target=st.sampled_from(list(TARGETS)),
    size=st.tuples(st.integers(1, 256), st.integers(1, 256)),
    text=st.text(),
    flow=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_what_is_written_is_what_is_read(path, tag, target, size, text, flow, encoding, newline):
    width, height = size[0] * 8, size[1] * 8
    written = {
        "name": "demo",
        "license": "mit",
        "source": {"repo": "a/b"},
        "card": {"text": text},
        "variants": {"THE-TAG": {"target": target.upper(), "size": f"{width}x{height}"}},
    }
    content = yaml.safe_dump(written, default_flow_style=flow).replace("THE-TAG", tag)
    path.write_text(content, encoding=encoding, newline=newline)
    recipe = load_recipe(path)
    assert recipe.card.text == text
    assert (recipe.variants[tag].target, recipe.variants[tag].size) == (target, (width, height))
