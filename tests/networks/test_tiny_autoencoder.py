"""TAESD as a pipeline's VAE and as a lone model, against diffusers' own loader and pipelines."""

import dataclasses
import hashlib
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import publisher
from publisher.checks.gate import relative_error
from publisher.errors import SourceError
from publisher.families.known import ARCHITECTURES
from tests import models
from tests.building import build, manifest_of, run
from tests.drawing import SAME_IN_FP32, draw, mask, photo, psnr, torch_pipeline
from tests.sources.support import edit_json, opened

NARROW = {"encoder_block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return models.make_tiny_autoencoder(tmp_path_factory.mktemp("narrow") / "small", **NARROW)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return models.make_tiny_autoencoder(tmp_path_factory.mktemp("whole") / "small")


@pytest.mark.parametrize(
    ("family", "prefix"), [("sd15", "StableDiffusion"), ("sdxl-base", "StableDiffusionXL")]
)
def test_as_the_vae_of_a_pipeline(tiny, narrow, tmp_path, family, prefix):
    artifact = build(tmp_path, tiny(family), vae={"path": str(narrow)}, safety_checker=False)
    assert manifest_of(artifact)["drawing"]["psnr"] > 60
    for task, infix, arguments in (
        ("text-to-image", "", {}),
        ("image-to-image", "Img2Img", {"image": photo(), "strength": 0.7}),
        ("inpainting", "Inpaint", {"image": photo(), "mask_image": mask(), "width": 64, "height": 64}),
    ):
        theirs = torch_pipeline(
            tiny(family), f"{prefix}{infix}Pipeline", vae=diffusers.AutoencoderTiny.from_pretrained(narrow)
        )
        ours = publisher.load_pipeline(artifact, task=task)
        assert psnr(draw(ours, **arguments)[0], draw(theirs, **arguments)[0]) > SAME_IN_FP32, task


@pytest.mark.parametrize("variant", [{}, {"precision": "fp16", "target": "cuda"}])
def test_as_a_lone_model(narrow, tmp_path, variant):
    artifact = build(tmp_path, narrow, variant, samples=[{"size": "64x48"}])
    manifest = manifest_of(artifact)
    assert (
        list(manifest["components"]) == ["vae_encoder", "vae_decoder"] and manifest["samples"][0]["psnr"] > 40
    )
    if not variant:
        theirs, image = (
            diffusers.AutoencoderTiny.from_pretrained(narrow).requires_grad_(False),
            torch.rand(2, 3, 36, 52),
        )
        (latents,) = run(artifact, "vae_encoder", sample=image.numpy()).values()
        assert relative_error(latents, theirs.encode(image).latents.numpy()) < 1e-5
        (decoded,) = run(artifact, "vae_decoder", latent_sample=latents).values()
        assert relative_error(decoded, theirs.decode(torch.from_numpy(latents)).sample.numpy()) < 1e-5


def test_a_lone_file_needs_no_config_and_no_family(tiny, whole, tmp_path):
    file = shutil.copy(whole / models.DIFFUSERS_WEIGHTS, tmp_path / "preview.safetensors")
    digests = {
        manifest_of(build(tmp_path / "out", source, check="none"))["files"]["vae_decoder/weights.pb"][
            "sha256"
        ]
        for source in (whole, file)
    }
    assert len(digests) == 1
    assert opened(tiny("sd15"), vae={"path": file}).networks["vae"].class_name == "AutoencoderTiny"


def test_a_pipeline_that_has_one_builds_and_can_get_a_full_vae_back(tiny, narrow, tmp_path):
    source = shutil.copytree(tiny("sd21"), tmp_path / "sdxs", ignore=shutil.ignore_patterns("vae"))
    shutil.copytree(narrow, source / "vae")
    edit_json(source / "model_index.json", vae=["diffusers", "AutoencoderTiny"])
    ours = publisher.load_pipeline(build(tmp_path, source, check="none"))
    assert psnr(draw(ours)[0], draw(torch_pipeline(source))[0]) > SAME_IN_FP32
    assert opened(source, vae={"path": tiny("vae")}).networks["vae"].class_name == "AutoencoderKL"
    with pytest.raises(SourceError, match=r"its scaling_factor is 0\.13025"):
        opened(source, vae={"path": tiny("sdxl-base") / "vae"})


@pytest.mark.parametrize(
    ("family", "right", "wrong"), [("sd15", "taesd", "TAESDXL"), ("sdxl-base", "taesdxl", "taesd")]
)
def test_the_other_familys_is_refused_by_its_name(tiny, narrow, tmp_path, family, right, wrong):
    assert (
        opened(
            tiny(family), vae={"path": shutil.copytree(narrow, tmp_path / "a" / right)}
        ).geometry.pixels_per_latent
        == 8
    )
    with pytest.raises(SourceError, match="is a VAE for other models"):
        opened(tiny(family), vae={"path": shutil.copytree(narrow, tmp_path / wrong)})


def test_an_official_one_is_known_by_its_hash_under_any_name(tiny, narrow, tmp_path, monkeypatch):
    sdxl, sha256 = (
        ARCHITECTURES["sdxl-base"],
        hashlib.sha256((narrow / models.DIFFUSERS_WEIGHTS).read_bytes()).hexdigest(),
    )
    space = dataclasses.replace(sdxl.latent_space, tiny=("taesdxl", sha256))
    monkeypatch.setitem(ARCHITECTURES, "sdxl-base", dataclasses.replace(sdxl, latent_space=space))
    with pytest.raises(SourceError, match="for SDXL, where the source needs one for Stable Diffusion 1"):
        opened(tiny("sd15"), vae={"path": shutil.copytree(narrow, tmp_path / "taesd")})


def test_what_cannot_serve_is_named(tiny, narrow, tmp_path):
    for_flux = models.make_tiny_autoencoder(tmp_path / "f1", **NARROW, latent_channels=16)
    with pytest.raises(SourceError, match="its latent_channels is 16"):
        opened(tiny("sd15"), vae={"path": for_flux})

    tensors = load_file(narrow / models.DIFFUSERS_WEIGHTS)
    half = {
        name.removeprefix("decoder.layers."): each
        for name, each in tensors.items()
        if name.startswith("decoder.")
    }
    save_file(half, tmp_path / "taesd_decoder.safetensors")
    with pytest.raises(SourceError, match="one half of a tiny autoencoder"):
        opened(tiny("sd15"), vae={"path": tmp_path / "taesd_decoder.safetensors"})

    normalized = {"latents_mean": [1] * 4, "latents_std": [2] * 4, "scaling_factor": 0.5}
    playground = models.make_pipeline("sdxl-base", tmp_path / "playground", vae=normalized)
    with pytest.raises(SourceError, match="normalizes its latents"):
        opened(playground, vae={"path": narrow})
