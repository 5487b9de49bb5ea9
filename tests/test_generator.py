import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import publisher
from publisher import PublisherError
from tests import models
from tests.drawing import SAME_IN_FP16, SAME_IN_FP32, built, draw, mask, photo, psnr, torch_pipeline


@pytest.mark.parametrize(
    ("family", "task", "arguments"),
    [
        ("sd15", None, {"width": 88, "height": 72, "negative_prompt": "fog", "num_images_per_prompt": 2}),
        ("sd15", "image-to-image", {"image": photo(72, 64), "strength": 0.7}),
        ("sd15", "inpainting", {"image": photo(), "mask_image": mask()}),
        ("sd15-inpaint", None, {"image": photo(), "mask_image": mask()}),
        ("sd21", None, {"prompt": ["a cat", "the dog"], "guidance_scale": 1}),
        ("sdxl-base", None, {"clip_skip": 1}),
        ("sdxl-base", "inpainting", {"image": photo(), "mask_image": mask()}),
        ("sdxl-refiner", None, {"image": photo(), "strength": 0.7}),
    ],
)
def test_a_seed_gives_torchs_picture(tiny, family, task, arguments):
    pipeline = publisher.load_pipeline(built(tiny(family)), task=task)
    expected = draw(torch_pipeline(tiny(family), task and type(pipeline).__name__), **arguments)
    for ours, theirs in zip(draw(pipeline, **arguments), expected, strict=True):
        assert psnr(ours, theirs) > SAME_IN_FP32


def test_the_comparison_tells_prompts_and_seeds_apart(tiny):
    pipeline = publisher.load_pipeline(built(tiny("sd15")))
    assert psnr(draw(pipeline)[0], draw(pipeline, prompt="fog")[0]) < 30
    assert psnr(draw(pipeline)[0], draw(pipeline, seed=8)[0]) < 30


@pytest.mark.parametrize(
    ("family", "variant", "least"),
    [
        ("sdxl-base", {"precision": "fp16"}, SAME_IN_FP16),
        ("sdxl-base", {"precision": "fp16", "target": "openvino", "format": "openvino"}, SAME_IN_FP16),
        ("sd15", {"size": "64x64", "batch": 2}, SAME_IN_FP32),
    ],
)
def test_other_kinds_of_variant(tiny, family, variant, least):
    ours = draw(publisher.load_pipeline(built(tiny(family), **variant)), num_images_per_prompt=3)
    for one, other in zip(ours, draw(torch_pipeline(tiny(family)), num_images_per_prompt=3), strict=True):
        assert psnr(one, other) > least


def test_guidance_distilled_into_the_unet(tmp_path):
    from diffusers import LCMScheduler

    source = models.make_pipeline("sd21", tmp_path / "lcm", unet={"time_cond_proj_dim": 16})
    theirs = torch_pipeline(source, scheduler=LCMScheduler.from_pretrained(source / "scheduler"))
    ours = publisher.load_pipeline(built(source), scheduler="lcm")
    assert psnr(draw(ours)[0], draw(theirs)[0]) > SAME_IN_FP32


def test_the_safety_checker_blacks_out_what_it_flags(tiny, tmp_path):
    source = shutil.copytree(tiny("sd15"), tmp_path / "strict")
    weights = load_file(tiny("sd15") / "safety_checker" / "model.safetensors")
    weights["concept_embeds_weights"].fill_(-1)
    save_file(weights, source / "safety_checker" / "model.safetensors")
    output = publisher.load_pipeline(built(source))("a cat", num_inference_steps=2, num_images_per_prompt=2)
    assert output.nsfw_content_detected == [True, True]
    assert [image.getbbox() for image in output.images] == [None, None]


def test_a_damaged_folder_is_refused_and_a_stray_file_is_not(tiny, tmp_path):
    folder = shutil.copytree(built(tiny("sd15")), tmp_path / "copy")
    (folder / "notes.txt").touch()
    publisher.load_pipeline(folder)
    with (folder / "unet" / "weights.pb").open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(PublisherError, match=r"changed: unet/weights\.pb"):
        publisher.load_pipeline(folder)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("vae", {}, "lone VAE"),
        ("sd15-inpaint", {"task": "text-to-image"}, "needs an image and a mask"),
        ("sdxl-refiner", {"task": "text-to-image"}, "it is a refiner"),
        ("sd15", {"task": "upscale"}, "Choose from: text-to-image"),
        ("sd15", {"scheduler": "eueler"}, "Did you mean euler"),
        ("sd15", {"device": "gpu"}, "Choose from: cpu, cuda"),
        ("sd15", {"device": "migraphx"}, "pip install onnxruntime-migraphx"),
    ],
)
def test_what_cannot_work_is_explained_before_any_session(tiny, family, options, cause):
    with pytest.raises(PublisherError, match=cause):
        publisher.load_pipeline(built(tiny(family)), **options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"width": 72, "height": 64}, "only pictures of width=64, height=64"),
        ({"clip_skip": 1}, "Set `clip_skip` in the recipe"),
        ({"cross_attention_kwargs": {"gligen": 1}}, "no input for: cross_attention_kwargs"),
        ({"latents": torch.full((1, 4, 8, 8), torch.nan)}, "NaN or infinity"),
    ],
)
def test_a_call_that_the_graphs_cannot_honour_fails(tiny, arguments, cause):
    with pytest.raises(PublisherError, match=cause):
        draw(publisher.load_pipeline(built(tiny("sd15"), size="64x64", batch=2)), **arguments)
