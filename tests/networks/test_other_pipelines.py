"""Models that differ from Stable Diffusion in their pipeline alone: InstructPix2Pix and Playground 2.5."""

import shutil

import pytest
from click.testing import CliRunner
from PIL import Image

import publisher
from publisher.cli.main import main
from publisher.errors import SourceError
from tests import models
from tests.building import build, graph_of, manifest_of
from tests.drawing import (
    PROMPT,
    SAME_IN_FP16,
    SAME_IN_FP32,
    STEPS,
    built,
    draw,
    photo,
    psnr,
    snippets,
    torch_pipeline,
)
from tests.sources.support import edit_json, original_checkpoint, save

EDITING = "StableDiffusionInstructPix2PixPipeline"


def with_scheduler(folder, config):
    models.write_json(folder / "scheduler/scheduler_config.json", config)
    edit_json(folder / "model_index.json", scheduler=["diffusers", config["_class_name"]])


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = models.make_pipeline("sd15", tmp_path_factory.mktemp("editor") / "sd15", unet={"in_channels": 8})
    edit_json(folder / "model_index.json", _class_name=EDITING)
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    with_scheduler(folder, {"_class_name": "EulerAncestralDiscreteScheduler", **betas})
    return folder


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(88, 72).save("photo.png")

    def generate(model, *arguments):
        common = ["--prompt", PROMPT, "--steps", STEPS, "--seed", 7, "-o", "out.png"]
        return CliRunner().invoke(
            main, list(map(str, ["generate", model, *common, *arguments])), catch_exceptions=False
        )

    return generate


def test_an_editing_model_is_checked_and_draws_diffusers_picture(editor, tmp_path, generate):
    artifact = build(tmp_path, editor, samples=[{"prompt": "make it snow", "steps": 2}])
    manifest = manifest_of(artifact)
    assert (manifest["family"], manifest["pipeline"]) == ("instruct-pix2pix", EDITING)
    assert manifest["drawing"]["psnr"] > 60 and manifest["samples"][0]["original"]

    (expected,) = draw(torch_pipeline(editor), image=photo(88, 72), image_guidance_scale=1.2)
    assert generate(artifact, "--image", "photo.png", "--image-guidance", 1.2, "--batch", 2).exit_code == 0
    with Image.open("out-1.png") as picture:
        assert psnr(picture, expected) > SAME_IN_FP32
    (loaded,) = draw(publisher.load_pipeline(artifact), image=photo(88, 72), image_guidance_scale=1.2)
    assert psnr(loaded, expected) > SAME_IN_FP32

    card = (artifact / "README.md").read_text("utf-8")
    assert "--image photo.png" in snippets(card, "With publisher")[0][1] and "With optimum" not in card


def test_a_fixed_batch_has_room_for_the_three_passes_of_an_edit(editor, tmp_path):
    artifact = build(tmp_path, editor, {"precision": "fp16", "batch": 1}, check="none")
    assert graph_of(artifact, "unet").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    (picture,) = draw(publisher.load_pipeline(artifact), image=photo())
    assert psnr(picture, draw(torch_pipeline(editor), image=photo())[0]) > SAME_IN_FP16


def test_an_editing_model_is_told_by_its_channels(tiny, editor, tmp_path):
    file = save(original_checkpoint(editor), tmp_path / "edit.safetensors")
    misnamed = shutil.copytree(editor, tmp_path / "misnamed")
    edit_json(misnamed / "model_index.json", _class_name="StableDiffusionPipeline")
    expected = manifest_of(built(editor))["files"]["unet/weights.pb"]
    for source in ({"path": str(file), "config": str(tiny("sd15"))}, misnamed):
        manifest = manifest_of(build(tmp_path / "out", source, check="none"))
        assert (manifest["pipeline"], manifest["files"]["unet/weights.pb"]) == (EDITING, expected)


def test_options_of_the_wrong_task_are_named(tiny, editor, generate):
    for model, arguments, message in (
        (editor, [], "it is an editing model, which needs an image"),
        (editor, ["--image", "photo.png", "--strength", 0.5], "takes no --strength"),
        (tiny("sd15"), ["--image", "photo.png", "--image-guidance", 2], "is for editing models"),
    ):
        result = generate(built(model), *arguments)
        assert result.exit_code == 1 and message in " ".join(result.output.split())


def test_playground_is_checked_and_draws_diffusers_picture(tmp_path, generate):
    latents = {
        "latents_mean": [-1.6574, 1.886, -1.383, 2.5155],
        "latents_std": [8.4927, 5.9022, 6.5498, 5.2299],
    }
    source = models.make_pipeline("sdxl-base", tmp_path / "source", vae=latents | {"scaling_factor": 0.5})
    with_scheduler(source, {"_class_name": "EDMDPMSolverMultistepScheduler", "sigma_data": 0.5})
    artifact = build(tmp_path, source)
    assert manifest_of(artifact)["drawing"]["psnr"] > 60
    assert generate(artifact, "--guidance", 3).exit_code == 0
    with Image.open("out.png") as picture:
        assert psnr(picture, draw(torch_pipeline(source), guidance_scale=3)[0]) > SAME_IN_FP32


def test_an_editing_model_refuses_a_tiny_autoencoder(editor, tmp_path):
    with pytest.raises(SourceError, match="takes its picture as unscaled latents"):
        build(tmp_path, editor, vae={"path": str(models.make_tiny_autoencoder(tmp_path / "small"))})
