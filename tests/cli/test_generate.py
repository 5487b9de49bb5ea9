import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler
from PIL import Image

import publisher
from publisher.artifact.reading import read_manifest
from publisher.cli.main import main
from publisher.runtime.image_files import save_png
from tests.building import build
from tests.bundles import read_tree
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


def masked(drawn):
    return np.where(np.asarray(mask())[..., None], drawn, photo())


@pytest.mark.parametrize(
    ("family", "size"), [("sd15", (64, 64)), ("sd15-inpaint", (70, 61)), ("sdxl-base", (300, 200))]
)
def test_inpainting_keeps_every_pixel_that_the_mask_leaves_black(tiny, generate, family, size):
    photo(*size).save("photo.png")
    mask(*size).save("mask.png")
    generate(built(tiny(family)), "--image", "photo.png", "--mask", "mask.png")
    changed = (np.asarray(opened("out.png")) != np.asarray(photo(*size))).any(axis=-1)
    white = np.asarray(mask(*size)) > 0
    assert not changed[~white].any() and changed[white].mean() > 0.99


def test_the_models_settings_are_the_defaults_and_options_overrule_them(tiny, tmp_path, generate):
    sampling = {"steps": 2, "guidance": 3, "negative_prompt": "fog", "size": "72x64", "sigmas": "karras"}
    recipe = write_recipe(
        tmp_path / "r.yaml", tiny("sd21"), {"v": {}}, scheduler="DPM++ 2M SDE", sampling=sampling
    )
    folder = publisher.build(recipe, tmp_path / "out", check="none")["v"]
    options = {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True}
    scheduler = DPMSolverMultistepScheduler.from_pretrained(tiny("sd21") / "scheduler", **options)
    theirs = torch_pipeline(tiny("sd21"), scheduler=scheduler)

    result = CliRunner().invoke(
        main, ["generate", str(folder), "--prompt", PROMPT, "--seed", "7", "-o", "own.png"]
    )
    assert result.exit_code == 0, result.output
    (expected,) = draw(
        theirs, num_inference_steps=2, guidance_scale=3, negative_prompt="fog", width=72, height=64
    )
    assert psnr(opened("own.png"), expected) > SAME_IN_FP32
    assert opened("own.png").text["scheduler"] == "dpm++-2m-sde-karras"
    loaded = publisher.load_pipeline(folder)(PROMPT, generator=torch.Generator().manual_seed(7))
    assert psnr(loaded.images[0], expected) > SAME_IN_FP32

    generate(
        folder,
        "--guidance",
        5,
        "--negative-prompt",
        "",
        "--size",
        "64",
        "--sigmas",
        "normal",
        "--spacing",
        "trailing",
    )
    theirs.scheduler = type(scheduler).from_pretrained(
        tiny("sd21") / "scheduler", algorithm_type="sde-dpmsolver++", timestep_spacing="trailing"
    )
    assert psnr(opened("out.png"), draw(theirs, guidance_scale=5)[0]) > SAME_IN_FP32


def test_a_model_of_one_step_still_takes_a_step_from_a_picture(tiny, tmp_path, generate):
    recipe = write_recipe(
        tmp_path / "r.yaml", tiny("sdxl-base"), {"v": {}}, sampling={"steps": 1, "guidance": 0}
    )
    folder = publisher.build(recipe, tmp_path / "out", check="none")["v"]
    arguments = [
        "--prompt",
        "a",
        "--negative-prompt",
        "b",
        "--image",
        "photo.png",
        "--strength",
        "0.5",
        "-o",
        "a.png",
    ]
    result = CliRunner().invoke(main, ["generate", str(folder), *arguments])
    assert opened("a.png").text["steps"] == "2"
    assert "negative prompt has no effect" in result.stderr


def test_weights_are_read_only_when_asked_for(tiny, generate):
    def drawn(prompt, *options):
        generate(built(tiny("sd15")), "--prompt", prompt, *options)
        return opened("out.png").tobytes()

    assert drawn("the (cat:1.0)", "--weighted") == drawn("the cat") != drawn("the (cat:1.0)")
    assert drawn("the (cat:1.5)", "--weighted") != drawn("the cat")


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
        (expected,) = draw(theirs, seed, **arguments)
        assert psnr(opened(path), masked(expected) if "mask_image" in arguments else expected) > SAME_IN_FP32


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
    assert psnr(opened("out.png"), masked(expected) if inpainting else expected) > SAME_IN_FP32
    assert read_manifest(built(tiny("sdxl-refiner"))).digest in opened("out.png").text["refiner"]


def test_a_refiner_takes_the_steps_of_the_model_that_it_follows(tiny, generate, tmp_path):
    base = build(tmp_path / "base", tiny("sdxl-base"), scheduler="ddim")
    generate(base, "--refiner", built(tiny("sdxl-refiner")), "--refine-from", 0.5)

    pipelines = [torch_pipeline(tiny(family)) for family in ("sdxl-base", "sdxl-refiner")]
    for pipeline in pipelines:
        pipeline.scheduler = DDIMScheduler.from_pretrained(base / "scheduler")
    latents = draw(pipelines[0], denoising_end=0.5, output_type="latent")
    (expected,) = draw(pipelines[1], image=latents, denoising_start=0.5)
    assert psnr(opened("out.png"), expected) > SAME_IN_FP32


def test_a_strength_that_starts_past_the_handover_leaves_all_its_steps_to_the_refiner(tiny, generate):
    start = ["--image", "photo.png", "--strength", 0.2, "--steps", 10, "--refine-from", 0.5]
    generate(built(tiny("sdxl-base")), "--refiner", built(tiny("sdxl-refiner")), *start)

    base = torch_pipeline(tiny("sdxl-base"), "StableDiffusionXLImg2ImgPipeline")
    steps = {"num_inference_steps": 10}
    noised = draw(base, image=photo(), strength=0.2, denoising_end=0.5, output_type="latent", **steps)
    (expected,) = draw(torch_pipeline(tiny("sdxl-refiner")), image=noised, denoising_start=0.8, **steps)
    assert psnr(opened("out.png"), expected) > SAME_IN_FP32


def test_a_refiner_with_another_noise_schedule_is_refused(tiny, generate, tmp_path):
    refiner = ["--refiner", built(tiny("sdxl-refiner"))]
    source = {"path": str(tiny("sdxl-base")), "prediction_type": "v_prediction", "zero_terminal_snr": True}
    assert "another noise schedule" in generate(build(tmp_path / "v", source), *refiner, status=1).stderr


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
    save_png(photo(), tmp_path / "out.png", {"model": "m", "task": "text-to-image", "seed": 1})
    earlier = (tmp_path / "out.png").read_bytes()
    assert cause in generate(built(tiny("sd15"), size="64x64", batch=2), *options, status=status).stderr
    assert (tmp_path / "out.png").read_bytes() == earlier


def test_only_its_own_pictures_are_replaced_and_never_an_input(tiny, generate, tmp_path):
    model = built(tiny("sd15"))
    generate(model), generate(model)
    photo().save("out-2.png")
    (tmp_path / "link.png").symlink_to("out.png")
    before = read_tree(tmp_path)
    for options, cause in (
        (["--image", "link.png"], "is an input"),
        (["--image", "photo.png", "--mask", "mask.png", "-o", "mask.png"], "is an input"),
        (["-o", "photo.png"], "did not make it"),
        (["--batch", 2], "did not make it"),
    ):
        assert cause in generate(model, *options, status=1).stderr
    assert read_tree(tmp_path) == before
