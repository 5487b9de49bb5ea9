"""OpenVINO GenAI draws torch's picture from our IR."""

import numpy as np
import openvino
import openvino_genai
import pytest
import torch
from PIL import Image

from tests import models
from tests.building import build
from tests.drawing import IR, PROMPT, SAME_IN_FP16, STEPS, built, draw, photo, psnr, snippets, torch_pipeline

pytestmark = pytest.mark.slow
# Left alone, recent CPUs compute in bf16.
EXACT = {"INFERENCE_PRECISION_HINT": "f32"}
# For SDXL it swaps the sides in `time_ids`.
SQUARE = {"width": 64, "height": 64}


def drawn(pipeline, *images, **arguments):
    arguments = {"num_inference_steps": STEPS, "generator": openvino_genai.TorchGenerator(7)} | arguments
    return pipeline.generate(PROMPT, *images, **arguments).data[0]


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base", "flux1-dev", "sd35-medium"])
def test_from_text(tiny, family):
    pipeline = openvino_genai.Text2ImagePipeline(built(tiny(family), **IR), "CPU", **EXACT)
    arguments = SQUARE | {"guidance_scale": 3}
    assert (
        psnr(drawn(pipeline, **arguments), draw(torch_pipeline(tiny(family)), **arguments)[0]) > SAME_IN_FP16
    )


def test_klein(tiny):
    """GenAI draws its noise before it packs the latents, and spaces several steps in its own way."""
    source, arguments = tiny("flux2-klein-4b"), SQUARE | {"guidance_scale": 1, "num_inference_steps": 1}
    noise = torch.randn(1, 32, 8, 8, generator=torch.Generator().manual_seed(7))
    (expected,) = draw(torch_pipeline(source), latents=torch.pixel_unshuffle(noise, 2), **arguments)
    pipeline = openvino_genai.Text2ImagePipeline(built(source, **IR), "CPU", **EXACT)
    assert psnr(drawn(pipeline, **arguments), expected) > SAME_IN_FP16


def test_z_image(tiny):
    """From optimum-intel's own export, GenAI's picture is 37 dB from diffusers' too."""
    source, arguments = tiny("z-image-turbo"), SQUARE | {"guidance_scale": 0}
    pipeline = openvino_genai.Text2ImagePipeline(built(source, **IR), "CPU", **EXACT)
    assert psnr(drawn(pipeline, **arguments), draw(torch_pipeline(source), **arguments)[0]) > 35


def test_from_a_picture_and_with_fixed_shapes_as_on_an_npu(tiny):
    pipeline = openvino_genai.Image2ImagePipeline(built(tiny("sd21"), **IR))
    pipeline.reshape(1, 64, 64, 3)
    pipeline.compile("CPU", **EXACT)
    arguments = {"strength": 0.7, "guidance_scale": 3}
    theirs = torch_pipeline(tiny("sd21"), "StableDiffusionImg2ImgPipeline")
    picture = drawn(pipeline, openvino.Tensor(np.array(photo())[None]), **arguments)
    assert psnr(picture, draw(theirs, image=photo(), **arguments)[0]) > SAME_IN_FP16


@pytest.mark.parametrize("guidance", [1, 3])
def test_the_cards_snippet(tiny, guidance, tmp_path, monkeypatch):
    sampling = {"steps": 2, "guidance": guidance, "negative_prompt": "blurry", "size": "48x32"}
    artifact = build(tmp_path, tiny("sd15"), IR, check="none", sampling=sampling)
    ((_, code),) = snippets((artifact / "README.md").read_text("utf-8"), "With OpenVINO GenAI")
    (tmp_path / "model").symlink_to(artifact)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    with Image.open("picture.png") as picture:
        assert picture.size == (48, 32)


def test_a_card_offers_it_only_where_it_works(tiny, tmp_path):
    vae = {"path": str(models.make_tiny_autoencoder(tmp_path / "small"))}
    for fields in ({"scheduler": "dpm++"}, {"vae": vae}):
        artifact = build(tmp_path, tiny("sd15"), IR, check="none", **fields)
        assert "GenAI" not in (artifact / "README.md").read_text("utf-8")
        with pytest.raises(RuntimeError, match="Unsupported"):
            openvino_genai.Text2ImagePipeline(artifact, "CPU")
