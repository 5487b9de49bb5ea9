"""Each transformer family's graphs draw what diffusers draws from the same folder."""

import functools

import pytest

from publisher.artifact.reading import read_manifest
from publisher.checks.built_model import BuiltModel
from publisher.runtime.drawing import Request
from publisher.runtime.generation import generate
from tests.building import TARGETS_WITH_OWN_GRAPHS
from tests.drawing import PROMPT, SAME_IN_FP16, SAME_IN_FP32, built, draw, psnr, torch_pipeline

FAMILIES = ("flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium")
SIZES = ((80, 48), (64, 112))
STEPS = 2
GUIDANCE = {"flux2-klein-4b": 1, "z-image-turbo": 2, "flux1-schnell": 0}
QUICK = ({"target": "cpu", "precision": "fp32"}, {"target": "cuda", "precision": "fp16"})
OTHERS = (
    *(
        {"target": target, "precision": "fp16"}
        for target in TARGETS_WITH_OWN_GRAPHS
        if target not in ("cpu", "cuda")
    ),
    {"target": "openvino", "precision": "fp16", "format": "openvino"},
)


@functools.cache
def expected(source, size):
    arguments = {"width": size[0], "height": size[1], "guidance_scale": GUIDANCE.get(source.name, 3)}
    arguments |= {"max_sequence_length": 256} if source.name == "flux1-schnell" else {}
    return draw(torch_pipeline(source), num_inference_steps=STEPS, **arguments)[0]


def drawn(source, variant, size):
    """On the variant's provider if it is here, and else as the checks emulate it."""
    folder = built(source, **variant)
    manifest = read_manifest(folder)
    files = {name: folder / name / manifest.variant.graph_file for name in manifest.components}
    model = BuiltModel(folder, manifest, (*files,), "tiny", "CPU" if "format" in variant else None, files)
    request = Request(PROMPT, (7,), size=size, steps=STEPS, guidance=GUIDANCE.get(source.name, 3))
    return generate(model, request)[0].image


@pytest.mark.parametrize(
    "variant",
    [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)],
    ids=lambda variant: "-".join(variant.values()),
)
@pytest.mark.parametrize("family", FAMILIES)
def test_two_sizes_on_every_target(tiny, family, variant):
    least = SAME_IN_FP32 if variant["precision"] == "fp32" else SAME_IN_FP16
    for size in SIZES:
        assert psnr(drawn(tiny(family), variant, size), expected(tiny(family), size)) > least


@pytest.mark.parametrize("family", ["flux1-schnell", "sd35-large"])
def test_the_other_member_of_a_family(tiny, family):
    assert psnr(drawn(tiny(family), QUICK[0], SIZES[0]), expected(tiny(family), SIZES[0])) > SAME_IN_FP32
