import json

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from publisher.artifact.folder import read_manifest
from publisher.cli.main import main
from tests.drawing import (
    PROMPT,
    SAME_IN_FP32,
    STEPS,
    built,
    draw,
    mask,
    photo,
    psnr,
    torch_pipeline,
    write_recipe,
)


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo().save("photo.png")
    mask().save("mask.png")

    def generate(model, *arguments, status=0):
        common = ["--prompt", PROMPT, "--steps", STEPS, "--seed", 7, "-o", "out.png"]
        result = CliRunner().invoke(
            main, list(map(str, ["generate", model, *common, *arguments])), catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    return generate


def opened(path):
    with Image.open(path) as picture:
        picture.load()
    return picture


def test_from_a_hub_tag_to_torchs_picture(tiny, hub, generate, tmp_path):
    from diffusers import EulerAncestralDiscreteScheduler

    recipe = write_recipe(tmp_path / "recipe.yaml", tiny("sd15"), {"fp32-cpu": {}})
    published = CliRunner().invoke(main, ["publish", str(recipe), "--to", "hf://acme", "--check", "none"])
    assert published.exit_code == 0, published.output
    options = ["--size", "88x72", "--negative-prompt", "霧", "--guidance", 4, "--scheduler", "euler-a"]
    result = generate("acme/tiny:fp32-cpu", *options)

    scheduler = EulerAncestralDiscreteScheduler.from_pretrained(tiny("sd15") / "scheduler")
    theirs = torch_pipeline(tiny("sd15"), scheduler=scheduler)
    (expected,) = draw(theirs, width=88, height=72, negative_prompt="霧", guidance_scale=4)
    assert psnr(opened("out.png"), expected) > SAME_IN_FP32
    assert result.stdout == "out.png  88x72  seed 7\n"
    record = opened("out.png").text
    assert record == {
        "prompt": PROMPT,
        "negative_prompt": "霧",
        "model": f"acme/tiny:fp32-cpu@{read_manifest(built(tiny('sd15'))).digest}",
        "task": "text-to-image",
        "steps": str(STEPS),
        "guidance": "4.0",
        "scheduler": "EulerAncestralDiscreteScheduler",
        "seed": "7",
    }
    generate(record["model"], *options, "-o", "again.png")
    assert opened("again.png").tobytes() == opened("out.png").tobytes()


@pytest.mark.parametrize(
    ("class_name", "options", "arguments"),
    [
        ("StableDiffusionPipeline", [], {}),
        ("StableDiffusionImg2ImgPipeline", ["--image", "photo.png"], {"image": photo()}),
        (
            "StableDiffusionInpaintPipeline",
            ["--image", "photo.png", "--mask", "mask.png"],
            {"image": photo(), "mask_image": mask()},
        ),
    ],
)
def test_each_picture_of_a_batch_is_that_of_its_own_seed(tiny, generate, class_name, options, arguments):
    generate(built(tiny("sd15")), "--batch", 2, *options)
    theirs = torch_pipeline(tiny("sd15"), class_name)
    for path, seed in (("out-1.png", 7), ("out-2.png", 8)):
        assert opened(path).text["seed"] == str(seed)
        assert psnr(opened(path), draw(theirs, seed, **arguments)[0]) > SAME_IN_FP32


@pytest.mark.parametrize("inpainting", [False, True])
def test_sdxl_with_its_refiner(tiny, generate, inpainting):
    options = ["--image", "photo.png", "--mask", "mask.png"] * inpainting
    generate(
        built(tiny("sdxl-base")), "--refiner", built(tiny("sdxl-refiner")), "--refine-from", 0.5, *options
    )

    class_name = "StableDiffusionXLInpaintPipeline" if inpainting else None
    first, second = (
        ({"image": photo(), "mask_image": mask()}, {"mask_image": mask()}) if inpainting else ({}, {})
    )
    first["generator"] = second["generator"] = torch.Generator().manual_seed(7)
    latents = draw(
        torch_pipeline(tiny("sdxl-base"), class_name), denoising_end=0.5, output_type="latent", **first
    )
    (expected,) = draw(
        torch_pipeline(tiny("sdxl-refiner"), class_name), image=latents, denoising_start=0.5, **second
    )
    assert psnr(opened("out.png"), expected) > SAME_IN_FP32
    assert read_manifest(built(tiny("sdxl-refiner"))).digest in opened("out.png").text["refiner"]


def test_a_photograph_is_scaled_down_and_a_fixed_size_is_taken(tiny, generate):
    photo(800, 600).save("large.jpg")
    assert "scaled down to 72x48" in generate(built(tiny("sd15")), "--image", "large.jpg").stderr
    assert opened("out.png").size == (72, 48)
    generate(built(tiny("sd15"), size="64x64", batch=2), "--image", "large.jpg")
    assert opened("out.png").size == (64, 64)


@pytest.mark.parametrize(
    ("variant", "convolution"),
    [({}, "Conv"), ({"precision": "fp16", "target": "openvino", "format": "openvino"}, "Convolution")],
)
def test_profile(tiny, generate, variant, convolution):
    profile = json.loads(generate(built(tiny("sdxl-base"), **variant), "--profile", "--json").stdout)[
        "profile"
    ]
    runs = {row["component"]: row["runs"] for row in profile["components"]}
    assert runs == {"text_encoder": 1, "text_encoder_2": 1, "unet": STEPS, "vae_decoder": 1}
    assert any(row["operator"] == convolution and row["seconds"] > 0 for row in profile["operators"])


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--mask", "mask.png"], 2, "--mask needs --image"),
        (["--size", "500x500"], 2, "multiple of 8"),
        (["--guidance", "nan"], 2, "finite"),
        (["--prompt", "caf\udce9"], 2, "not text"),
        (["--refiner", "./absent"], 1, "no artifact's folder at ./absent"),
        (["-o", "out.jpg"], 2, "must end in .png"),
        (["--size", "72"], 1, "makes only 64x64"),
        (["--image", __file__], 1, "as a picture"),
        (["--image", "photo.png", "--strength", 0.1], 1, "--strength"),
    ],
)
def test_bad_options_lose_no_earlier_picture(tiny, generate, tmp_path, options, status, cause):
    (tmp_path / "out.png").write_text("earlier")
    assert cause in generate(built(tiny("sd15"), size="64x64", batch=2), *options, status=status).stderr
    assert (tmp_path / "out.png").read_text() == "earlier"
