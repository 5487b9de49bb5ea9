"""Long and weighted prompts, against compel on torch's own text encoders."""

import compel
import pytest
import torch

import publisher
from publisher import PublisherError
from publisher.runtime.emphasis import parse_emphasis
from tests.drawing import SAME_IN_FP32, built, draw, psnr, torch_pipeline

LONG = "the cat " * 60 + "of the sea"


@pytest.mark.parametrize(
    ("prompt", "pieces"),
    [
        ("a (b:1.5) c", [("a ", 1), ("b", 1.5), (" c", 1)]),
        ("((a) b : .5 ) [c]", [("a", 0.55), (" b ", 0.5), (" ", 1), ("c", 1 / 1.1)]),
        (r"tom \(cat\), 3:2) ]", [("tom (cat), 3:2) ]", 1)]),
        ("(a [b", [("a ", 1.1), ("b", 1)]),
        ("(a:b:-1)BREAK c BREAKS", [("a:b", -1), (None, 1), (" c BREAKS", 1)]),
        ("", []),
    ],
)
def test_the_web_uis_syntax(prompt, pieces):
    assert parse_emphasis(prompt) == [(text, pytest.approx(weight)) for text, weight in pieces]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a <lora:b:1>", "Merge it"),
        ("[a:b:0.5]", "between steps"),
        ("[a|b]", "between steps"),
        ("(" * 99 + "a", "limit of 100"),
    ],
)
def test_syntax_that_would_be_misread_is_refused(prompt, message):
    with pytest.raises(PublisherError, match=message):
        parse_emphasis(prompt)


def by_compel(pipeline, prompt):
    """The states of each text encoder, side by side."""
    kinds = compel.ReturnedEmbeddingsType
    is_xl = hasattr(pipeline, "text_encoder_2")
    states = [
        compel.Compel(
            getattr(pipeline, f"tokenizer{suffix}"),
            getattr(pipeline, f"text_encoder{suffix}"),
            truncate_long_prompts=False,
            split_long_text_mode=compel.SplitLongTextMode.BRUTAL,
            returned_embeddings_type=kinds.PENULTIMATE_HIDDEN_STATES_NON_NORMALIZED
            if is_xl
            else kinds.LAST_HIDDEN_STATES_NORMALIZED,
        )(prompt)
        for suffix in ("", "_2")[: 1 + is_xl]
    ]
    return torch.cat(states, dim=-1)


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(LONG, LONG), ("the (cat:1.5) of", "the (cat)1.5 of"), (f"{LONG} (cat)", f"{LONG} cat+")],
    ids=["long", "weighted", "both"],
)
def test_the_states_are_compels(tiny, family, ours, theirs):
    pipeline = publisher.load_pipeline(built(tiny(family)), weighted=True)
    states = pipeline.encode_prompt(
        ours, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
    )[0]
    torch.testing.assert_close(states, by_compel(torch_pipeline(tiny(family)), theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "negative"), [(LONG, "fog"), ("fog", LONG), (LONG, None)], ids=["prompt", "negative", "alone"]
)
@pytest.mark.parametrize("family", ["sd21", "sdxl-base"])
def test_a_long_prompt_counts_in_full_on_either_side(tiny, family, prompt, negative):
    theirs = torch_pipeline(tiny(family))
    arguments = {}
    for name, text in (("prompt_embeds", prompt), ("negative_prompt_embeds", negative or "")):
        arguments[name] = torch.cat([by_compel(theirs, text), by_compel(theirs, "")], dim=1)[:, :154]
    if family == "sdxl-base":
        *_, arguments["pooled_prompt_embeds"], arguments["negative_pooled_prompt_embeds"] = (
            theirs.encode_prompt(prompt, negative_prompt=negative)
        )
        arguments["negative_prompt_embeds"] *= negative is not None
    (ours,) = draw(publisher.load_pipeline(built(tiny(family))), prompt=prompt, negative_prompt=negative)
    assert psnr(ours, draw(theirs, prompt=None, **arguments)[0]) > SAME_IN_FP32


def test_break_starts_a_chunk(tiny):
    pipeline, theirs = (
        publisher.load_pipeline(built(tiny("sd15")), weighted=True),
        torch_pipeline(tiny("sd15")),
    )
    expected = torch.cat([by_compel(theirs, "cat"), by_compel(theirs, "sea")], dim=1)
    torch.testing.assert_close(
        pipeline.encode_prompt("cat BREAK sea", "cpu", 1, False)[0], expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("variant", "prompt", "message"),
    [
        ({"size": "64x64", "batch": 2}, LONG, "fixed shapes take one"),
        ({}, "z " * 5000, "limit of 64 chunks"),
        ({}, "z" * 10**6, "characters"),
    ],
    ids=["fixed", "tokens", "characters"],
)
def test_a_prompt_that_cannot_count_in_full_is_refused(tiny, variant, prompt, message):
    with pytest.raises(PublisherError, match=message):
        draw(publisher.load_pipeline(built(tiny("sd15"), **variant)), prompt=prompt)


@pytest.mark.parametrize(
    ("family", "variant", "tolerance"),
    [
        ("sd15", {}, 1e-4),
        ("sd15", {"size": "64x64", "batch": 2}, 1e-4),
        ("sd21", {"target": "generic"}, 1e-4),
        ("sdxl-base", {}, 1e-4),
        ("sdxl-base", {"precision": "fp16"}, 3e-2),
        ("sdxl-base", {"precision": "fp16", "target": "openvino", "format": "openvino"}, 3e-2),
    ],
    ids=str,
)
def test_compel_gives_the_same_on_our_pipeline_also_where_it_masks(tiny, family, variant, tolerance):
    wrapper = compel.CompelForSDXL if family == "sdxl-base" else compel.CompelForSD
    pipelines = publisher.load_pipeline(built(tiny(family), **variant)), torch_pipeline(tiny(family))
    ours, theirs = (wrapper(each)("the cat++ of (the sea)0.3", negative_prompt="fog--") for each in pipelines)
    for name in ("embeds", "negative_embeds", *["pooled_embeds"] * (family == "sdxl-base")):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=tolerance, rtol=0)
    if not variant:
        given = {"prompt_embeds": ours.embeds, "negative_prompt_embeds": ours.negative_embeds, "prompt": None}
        if family == "sdxl-base":
            given |= {
                "pooled_prompt_embeds": ours.pooled_embeds,
                "negative_pooled_prompt_embeds": ours.negative_pooled_embeds,
            }
        assert psnr(*(draw(each, **given)[0] for each in pipelines)) > SAME_IN_FP32


def test_given_states_are_filled_to_the_length_of_a_long_negative_prompt(tiny):
    pipeline = publisher.load_pipeline(built(tiny("sd15")))
    given = by_compel(torch_pipeline(tiny("sd15")), "fog")
    (typed,) = draw(pipeline, prompt="fog", negative_prompt=LONG)
    assert (
        psnr(draw(pipeline, prompt=None, prompt_embeds=given, negative_prompt=LONG)[0], typed) > SAME_IN_FP32
    )
