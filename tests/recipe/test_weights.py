import pytest

from publisher.errors import RecipeError
from publisher.recipe.loader import load_recipe


@pytest.fixture
def variants(tmp_path):
    def load(text):
        (tmp_path / "r.yaml").write_text(f"name: demo\nlicense: mit\nsource: {{repo: acme/demo}}\n{text}")
        return load_recipe(tmp_path / "r.yaml").variants

    return load


def test_weights_are_an_axis_of_a_matrix(variants):
    made = variants(
        "matrix: {precision: [fp32, fp16], weights: [float, int8, {transformer: Q4}], target: generic,"
        " exclude: {precision: fp16, weights: int8}}"
    )
    assert {tag: (each.weights, each.opset) for tag, each in made.items()} == {
        "fp32-generic": (None, 17),
        "int8-generic": ("int8", 21),
        "int4-generic": ({"transformer": "int4"}, 21),
        "fp16-generic": (None, 17),
        "int4-fp16-generic": ({"transformer": "int4"}, 21),
    }


def test_one_format_reaches_denoisers_and_language_models(variants):
    made = variants(
        "variants: {int4-cpu: {precision: fp32, weights: int4, target: cpu}, int8-cpu: {weights: int8},"
        " amd: {weights: int4, target: migraphx}, named: {weights: {text_encoder: int4, unet: float}}}"
    )
    asked = (
        ("controlnet_canny", False),
        ("text_encoder", True),
        ("text_encoder", False),
        ("vae_decoder", False),
    )
    assert {
        tag: [each.weights_of(name, is_language_model=flag) for name, flag in asked]
        for tag, each in made.items()
    } == {
        "int4-cpu": ["int4", "int8", None, None],
        "int8-cpu": ["int8", "int8", None, None],
        "amd": ["int4", None, None, None],
        "named": [None, "int4", "int4", None],
    }


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("v: {weights: int3}", "v.weights: `int3` is not known"),
        ("v: {weights: [int4]}", "v.weights: must be one word"),
        ("v: {weights: {transformr: int4}}", "transformr: `transformr` is not known"),
        ("v: {weights: int8, target: migraphx}", "takes no int8 weights; they are for: cpu"),
        ("v: {weights: int4, target: coreml}", "takes no int4 weights"),
        ("v: {weights: int4, target: generic, opset: 17}", "needs opset 21"),
        ("v: {weights: int4, precision: int8}", "fp32 or fp16, not int8"),
        ("v: {weights: int4, precision: bf16, target: tensorrt}", "fp32 or fp16, not bf16"),
        ("int4-cpu: {}", "the tag says int4, but no weights are"),
        ("int8-cpu: {weights: int4}", "the tag says int8"),
    ],
)
def test_what_cannot_be_built_is_refused(variants, variant, message):
    with pytest.raises(RecipeError, match=message):
        variants(f"variants: {{{variant}}}")
