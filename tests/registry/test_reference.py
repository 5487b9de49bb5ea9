import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from publisher.errors import RecipeError
from publisher.registry.reference import Reference, open_registry, registry_of

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sd15", Reference("sd15")),
        ("acme/sd15:fp16-cuda", Reference("sd15", "fp16-cuda", namespace="acme")),
        (" hf://acme/sd1.5:1.10.r12\n", Reference("sd1.5", "1.10", 12, namespace="acme")),
        ("sd15:v1.rc", Reference("sd15", "v1.rc")),
        (f"sd15:fp32@{DIGEST.upper()}", Reference("sd15", "fp32", digest=DIGEST)),
        (f"sd15@{DIGEST}", Reference("sd15", digest=DIGEST)),
    ],
)
def test_parses(text, expected):
    assert Reference.parse(text) == expected


@pytest.mark.parametrize(
    "text", ["", "a/b/c", "../x", "a:", "a:main", "a:..", "a@", "a@sha256:ab", "a:b:c", "a:.r1"]
)
def test_refuses(text):
    with pytest.raises(RecipeError, match="is not a reference"):
        Reference.parse(text)


@settings(derandomize=True, max_examples=300, database=None)
@given(
    st.lists(
        st.sampled_from(["a", "B", "1", "/", ":", ".r", "@", DIGEST, ".", "-", " ", "é", "\0", "\\"])
    ).map("".join)
)
def test_any_text_gives_a_clear_error_or_a_reference_that_reads_back(text):
    try:
        reference = Reference.parse(text)
    except RecipeError:
        return
    assert Reference.parse(str(reference)) == reference
    assert not {"/", "\\", "\0"} & set(reference.model + (reference.tag or ""))


@pytest.mark.parametrize(
    "given", ["", "hf://", "hf:/acme", "hf://acme/model", "https://me:secret@example.org/x"]
)
def test_a_mistyped_destination_is_not_taken_for_a_folder(given):
    with pytest.raises(RecipeError, match="hf://NAMESPACE") as refusal:
        open_registry(given)
    assert "secret" not in str(refusal.value)


def test_a_namespace_means_the_hub_unless_a_mirror_is_named(tmp_path):
    reference = Reference.parse("acme/sd15")
    assert registry_of(reference, None).location == "hf://acme"
    assert registry_of(reference, tmp_path).location == str(tmp_path.resolve())
    with pytest.raises(RecipeError, match="not in hf://other"):
        registry_of(reference, "hf://other")
