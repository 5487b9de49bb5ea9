"""`directml` and `windowsml` variants on the real provider. docs/targets.md says what this does not show."""

import functools
from contextlib import ExitStack

import diffusers
import numpy as np
import pytest

from publisher.artifact.reading import read_manifest
from publisher.checks.gate import relative_error
from publisher.checks.runs import EmulatedGraph
from publisher.precisions import PRECISIONS
from publisher.runtime.drawing import Control
from tests import models
from tests.building import build, changed_copy
from tests.drawing import built, photo, psnr, torch_pipeline
from tests.providers import foreign
from tests.providers.directml.client import SANDBOX, DirectMl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SANDBOX.is_dir(), reason="`make test-slow` unpacks wine on x86-64 Debian"),
]
LAST_DIRECTML, NEWEST = "1.24", "1.30"
FP16 = {"target": "directml", "precision": "fp16"}
FORMS = {
    "fp16": FP16,
    "fp32": FP16 | {"precision": "fp32"},
    "fixed": FP16 | {"size": f"{foreign.WIDTH}x{foreign.HEIGHT}", "batch": 1},
    "opset14": FP16 | {"opset": 14},
    "opset15": FP16 | {"precision": "fp32", "opset": 15},
}
# Mesa rounds fp16 toward zero, which costs about 8 dB.
LEAST_PSNR = {"fp16": 40, "fp32": PRECISIONS["fp32"].least_psnr}
PICTURE = photo(foreign.WIDTH, foreign.HEIGHT)
every_form = pytest.mark.parametrize("variant", FORMS.values(), ids=FORMS)


@pytest.fixture(scope="session")
def directml():
    with ExitStack() as stack:
        yield functools.cache(lambda version: stack.enter_context(DirectMl(version)))


@pytest.fixture
def require_pictures(directml):
    """`measure` takes a runtime. Here it gets the oldest that the artifact claims, and the newest."""

    def require(artifact, measure):
        manifest = read_manifest(artifact)
        for version in (manifest.minimum_onnxruntime, NEWEST):
            directml(version).on_cpu.clear()
            assert measure(directml(version)) > LEAST_PSNR[manifest.variant.precision], version
            assert not directml(version).on_cpu, version

    return require


@every_form
def test_stable_diffusion_with_a_controlnet(tiny, controlnet, variant, require_pictures, tmp_path):
    nets = {"canny": {"path": str(controlnet("sd15"))}}
    artifact = build(tmp_path, tiny("sd15"), variant, check="none", controlnets=nets)
    net = diffusers.ControlNetModel.from_pretrained(controlnet("sd15"))
    theirs = torch_pipeline(tiny("sd15"), "StableDiffusionControlNetImg2ImgPipeline", controlnet=net)
    expected = foreign.draw_in_torch(
        theirs, image=PICTURE, control_image=PICTURE, strength=1, controlnet_conditioning_scale=1.0
    )
    request = {"image": PICTURE, "strength": 1, "controls": (Control("canny", PICTURE),)}
    require_pictures(artifact, lambda run: psnr(foreign.draw_on(run, artifact, **request), expected))


@every_form
def test_sdxl_with_a_tiny_autoencoder(tiny, variant, require_pictures, tmp_path):
    vae = models.make_tiny_autoencoder(tmp_path / "small")
    artifact = build(tmp_path, tiny("sdxl-base"), variant, check="none", vae={"path": str(vae)})
    parts = {"vae": diffusers.AutoencoderTiny.from_pretrained(vae)}
    theirs = torch_pipeline(tiny("sdxl-base"), "StableDiffusionXLImg2ImgPipeline", **parts)
    expected = foreign.draw_in_torch(theirs, image=PICTURE, strength=1)
    only, request = (
        ("text_encoder_2", "unet", "vae_encoder", "vae_decoder"),
        {"image": PICTURE, "strength": 1},
    )
    require_pictures(artifact, lambda run: psnr(foreign.draw_on(run, artifact, only, **request), expected))


@every_form
@pytest.mark.parametrize(
    ("family", "others"),
    [
        ("flux2-klein-4b", ("text_encoder", "vae_decoder")),
        ("flux1-dev", ("text_encoder_2",)),
        ("z-image-turbo", ()),
        ("sd35-medium", ()),
    ],
    ids=["klein", "flux1", "z-image", "sd35"],
)
def test_the_transformer_families(tiny, family, others, variant, require_pictures):
    """`others` are the kinds of network that the family brings along."""
    artifact, only = built(tiny(family), **variant), ("transformer", *others)
    require_pictures(artifact, lambda run: foreign.psnr_from_text(run, tiny(family), artifact, only))


@pytest.mark.parametrize(
    ("variant", "version"),
    [
        (FP16, LAST_DIRECTML),
        (FP16 | {"opset": 20, "int64_inputs": True}, "1.18"),
        (FP16 | {"target": "windowsml"}, NEWEST),
    ],
    ids=["last-directml", "opset20-int64", "windowsml"],
)
def test_other_variants_and_packages(tiny, directml, variant, version):
    artifact = built(tiny("sd21"), **variant)
    assert foreign.psnr_from_text(directml(version), tiny("sd21"), artifact) > LEAST_PSNR["fp16"]


@pytest.mark.parametrize(
    ("component", "file", "tensor", "enlarged"),
    [
        ("unet", "diffusion_pytorch_model.safetensors", "conv_in.weight", 500),
        ("text_encoder", "model.safetensors", "position_embedding.weight", 3000),
    ],
    ids=["group-norm", "layer-norms"],
)
def test_the_checks_widen_the_norms_whose_variance_passes_fp16(
    tiny, directml, component, file, tensor, enlarged, tmp_path
):
    def enlarge(tensors):
        weight = next(each for name, each in tensors.items() if name.endswith(tensor))
        weight *= enlarged / np.linalg.norm(weight[0])

    source, errors = changed_copy(tiny("sd15"), tmp_path / "source", f"{component}/{file}", enlarge), {}
    for check in ("none", "quick"):
        artifact = build(tmp_path / check, source, FP16, check=check, components=[component])
        errors[check] = foreign.error_of(directml(NEWEST), source, artifact, component)
    assert errors["quick"] < PRECISIONS["fp16"].tolerance < errors["none"]


def test_weights_in_blocks_mean_what_they_do_on_the_cpu(tiny, directml):
    artifact = built(tiny("sdxl-base"), **FP16, weights="int4")
    model, inputs = artifact / "unet/model.onnx", foreign.unet_inputs(artifact)
    result, expected = directml(LAST_DIRECTML)(model, inputs), EmulatedGraph(model)(inputs)
    assert relative_error(result["out_sample"], expected["out_sample"]) < PRECISIONS["fp16"].tolerance
