"""The tools that people already have load our artifacts, and draw torch's picture with them."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny
from PIL import Image

import publisher
from tests import models
from tests.drawing import (
    IR,
    PROMPT,
    SAME_IN_FP16,
    SAME_IN_FP32,
    STEPS,
    built,
    draw,
    mask,
    photo,
    psnr,
    snippets,
    torch_pipeline,
    write_recipe,
)

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
SIZE = {"width": 88, "height": 72}


@pytest.fixture
def in_their_environment(hub, tmp_path):
    def run(*arguments, venv=".venv-consumers"):
        python = ROOT / venv / PYTHON
        assert python.exists(), f"`make test-slow` makes {venv}"
        environment = os.environ | {"HF_HOME": str(tmp_path / "their-cache")}
        # As on the real Hub, storage must have another host name, or newer clients send it the token.
        environment["HF_ENDPOINT"] = hub.url.replace("127.0.0.1", "localhost")
        result = subprocess.run(
            [python, *arguments], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr[-2000:]

    return run


def publish(source, variants, folder, **fields):
    recipe = write_recipe(folder / "recipe.yaml", source, variants, **fields)
    publisher.publish([recipe], to="hf://acme", check="none")
    return {tag: publisher.pull(f"acme/tiny:{tag}", output=folder / tag) for tag in variants}


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base"])
def test_from_a_folder_and_from_the_hub(tiny, family, in_their_environment, tmp_path):
    folders = publish(tiny(family), {"fp32-cpu": {}, "fp16-cpu": {"precision": "fp16"}}, tmp_path)
    latents = np.random.default_rng(0).standard_normal((1, 4, 9, 11)).astype(np.float16)
    for tag, dtype in (("fp32-cpu", np.float32), ("fp16-cpu", np.float16)):
        np.save(tmp_path / f"{tag}.npy", latents.astype(dtype))
    consumers = ["optimum", "optimum_bound"] + ["diffusers"] * (family != "sdxl-base")
    jobs = [
        {
            "consumer": consumer,
            "model": model,
            "revision": revision,
            "latents": f"{tag}.npy",
            "output": f"{tag}-{consumer}-{revision}.png",
            "prompt": PROMPT,
            "num_inference_steps": STEPS,
            **SIZE,
        }
        for consumer in consumers
        for tag, folder in folders.items()
        for model, revision in ((str(folder), None), ("acme/tiny", tag))
    ]
    # With no revision, each gets the variant that main serves.
    on_main = (job for job in jobs if job["revision"] == "fp32-cpu" and job["consumer"] != "optimum_bound")
    jobs += [job | {"revision": None, "output": f"main-{job['consumer']}.png"} for job in on_main]
    in_their_environment(Path(__file__).with_name("consume.py"), json.dumps(jobs))

    (expected,) = draw(torch_pipeline(tiny(family)), latents=torch.from_numpy(latents).float(), **SIZE)
    for job in jobs:
        least = SAME_IN_FP16 if job["output"].startswith("fp16") else SAME_IN_FP32
        with Image.open(tmp_path / job["output"]) as picture:
            assert psnr(picture, expected) > least, job["output"]


@pytest.mark.parametrize("family", ["sd15", "sdxl-base"])
def test_optimum_loads_the_plain_pipeline_beside_controlnets_and_with_a_tiny_vae(
    tiny, family, in_their_environment, tmp_path
):
    vae = models.make_tiny_autoencoder(tmp_path / "small")
    nets = {"canny": {"path": str(models.make_controlnet(family, tmp_path / "canny"))}}
    folder = publish(tiny(family), {"v": {}}, tmp_path, controlnets=nets, vae={"path": str(vae)})["v"]
    latents = np.random.default_rng(0).standard_normal((1, 4, 9, 11), np.float32)
    np.save(tmp_path / "latents.npy", latents)
    call = {"latents": "latents.npy", "prompt": PROMPT, "num_inference_steps": STEPS, **SIZE}
    jobs = [
        {"consumer": "optimum", "model": str(folder), "revision": None, "output": "folder.png", **call},
        {"consumer": "optimum_bound", "model": "acme/tiny", "revision": "v", "output": "hub.png", **call},
    ]
    in_their_environment(Path(__file__).with_name("consume.py"), json.dumps(jobs))

    theirs = torch_pipeline(tiny(family), vae=AutoencoderTiny.from_pretrained(vae))
    (expected,) = draw(theirs, latents=torch.from_numpy(latents), **SIZE)
    for job in jobs:
        with Image.open(tmp_path / job["output"]) as picture:
            assert psnr(picture, expected) > SAME_IN_FP32, job["output"]


@pytest.mark.parametrize(
    ("family", "variant", "size"),
    [
        ("sd15", {}, (64, 64)),
        ("sd15-inpaint", {}, (64, 64)),
        ("sdxl-base", {"precision": "fp16", "size": "72x88", "batch": 2}, (72, 88)),
        ("sdxl-refiner", {}, (64, 64)),
    ],
)
def test_the_cards_optimum_snippet(tiny, family, variant, size, in_their_environment, tmp_path):
    folder = publish(tiny(family), {"v": variant}, tmp_path)["v"]
    photo().save(tmp_path / "photo.png")
    mask().save(tmp_path / "mask.png")
    ((_, code),) = snippets((folder / "README.md").read_text("utf-8"), "With optimum")
    in_their_environment("-c", code)
    with Image.open(tmp_path / "picture.png") as picture:
        assert picture.size == size


def test_optimum_intel_draws_stable_diffusion(tiny, in_their_environment, tmp_path):
    families, call = ("sd15", "sd21", "sdxl-base"), {"prompt": PROMPT, "num_inference_steps": STEPS, **SIZE}
    latents = np.random.default_rng(0).standard_normal((1, 4, 9, 11), np.float32)
    np.save(tmp_path / "latents.npy", latents)
    common = {"consumer": "intel", "revision": None, "latents": "latents.npy", **call}
    jobs = [{"model": str(built(tiny(each), **IR)), "output": f"{each}.png", **common} for each in families]
    in_their_environment(Path(__file__).with_name("consume.py"), json.dumps(jobs), venv=".venv-intel")
    for family in families:
        (expected,) = draw(torch_pipeline(tiny(family)), latents=torch.from_numpy(latents), **SIZE)
        with Image.open(tmp_path / f"{family}.png") as picture:
            assert psnr(picture, expected) > SAME_IN_FP16, family


# The shape of each transformer family's latents at 96x64, as its pipeline takes them.
LATENTS = {
    "flux2-klein-4b": (1, 128, 4, 6),
    "z-image-turbo": (1, 16, 8, 12),
    "flux1-dev": (1, 24, 64),
    "sd35-medium": (1, 16, 8, 12),
}


def with_timestep_in_fp16(module, arguments, named):
    """FLUX's pipelines give the timestep the type of the latents, which is that of a graph's output."""
    return arguments, named | {"timestep": ((named["timestep"] * 1000).half() / 1000).float()}


def transformer_jobs(source, consumers, folder, variant, tmp_path):
    """A job for each of the consumers, with the picture that diffusers draws for it."""
    call = {"prompt": PROMPT, "num_inference_steps": STEPS, "width": 96, "height": 64}
    call["guidance_scale"] = 1.0 if source.name == "flux2-klein-4b" else 3.0
    latents = np.random.default_rng(0).standard_normal(LATENTS[source.name]).astype(np.float16)
    theirs, precision = torch_pipeline(source), variant.get("precision", "fp32")
    if variant == {"precision": "fp16"} and source.name.startswith("flux"):
        theirs.transformer.register_forward_pre_hook(with_timestep_in_fp16, with_kwargs=True)
    (expected,) = draw(theirs, latents=torch.from_numpy(latents).float(), **call)
    name = f"{source.name}-{precision}"
    is_half = variant == {"precision": "fp16"}
    np.save(tmp_path / f"{name}.npy", latents if is_half else latents.astype(np.float32))
    call |= {"model": str(folder), "revision": None, "latents": f"{name}.npy"}
    return [({"consumer": each, "output": f"{name}-{each}.png", **call}, expected) for each in consumers]


@pytest.mark.parametrize(
    ("venv", "consumers", "variants"),
    [
        (
            ".venv-consumers",
            ["optimum", "optimum_bound"],
            [
                (family, variant)
                for family in ("flux1-dev", "sd35-medium")
                for variant in ({}, {"precision": "fp16"})
            ],
        ),
        (
            ".venv-intel",
            ["intel"],
            [(family, IR) for family in ("flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium")],
        ),
    ],
    ids=["optimum-onnx", "optimum-intel"],
)
def test_the_transformer_families(tiny, venv, consumers, variants, in_their_environment, tmp_path):
    jobs = [
        job
        for family, variant in variants
        for job in transformer_jobs(
            tiny(family), consumers, built(tiny(family), **variant), variant, tmp_path
        )
    ]
    in_their_environment(
        Path(__file__).with_name("consume.py"), json.dumps([job for job, _ in jobs]), venv=venv
    )
    for job, expected in jobs:
        with Image.open(tmp_path / job["output"]) as picture:
            least = SAME_IN_FP16 if "fp16" in job["output"] else SAME_IN_FP32
            assert psnr(picture, expected) > least, job["output"]


@pytest.mark.parametrize(
    ("family", "variant", "heading", "venv"),
    [
        ("flux1-schnell", {"weights": "int4", "batch": 1}, "With optimum\n", ".venv-consumers"),
        (
            "flux2-klein-4b",
            IR | {"weights": "int4", "precision": "fp32"},
            "With optimum-intel",
            ".venv-intel",
        ),
    ],
    ids=["optimum-onnx", "optimum-intel"],
)
def test_the_cards_snippet_draws_our_picture_from_4_bit_weights(
    tiny, family, variant, heading, venv, in_their_environment, tmp_path
):
    folder = publish(tiny(family), {"v": variant}, tmp_path, sampling={"size": "96x64"})["v"]
    ((_, code),) = snippets((folder / "README.md").read_text("utf-8"), heading)
    # The same noise as ours, and no bf16 on the CPUs that have it.
    seeded = code.replace("pipeline(", "pipeline(generator=torch.Generator().manual_seed(7), ")
    exact = seeded.replace('revision="v")', 'revision="v", ov_config={"INFERENCE_PRECISION_HINT": "f32"})')
    in_their_environment("-c", f"import torch\n{exact}", venv=venv)
    prompt = re.search(r'prompt=\[?"(.*?)"', code)[1]
    (expected,) = draw(publisher.load_pipeline(folder), prompt=prompt, num_inference_steps=None)
    with Image.open(tmp_path / "picture.png") as picture:
        assert psnr(picture, expected) > SAME_IN_FP16


def test_the_cards_intel_snippet_with_fixed_shapes(tiny, in_their_environment, tmp_path):
    folder = publish(
        tiny("sd15"), {"v": IR | {"size": "72x88", "batch": 1}}, tmp_path, sampling={"steps": 2}
    )["v"]
    ((_, code),) = snippets((folder / "README.md").read_text("utf-8"), "With optimum-intel")
    in_their_environment("-c", code, venv=".venv-intel")
    with Image.open(tmp_path / "picture.png") as picture:
        assert picture.size == (72, 88)
