"""Variants on their real providers. `make test-slow` installs OpenVINO's and a software WebGPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from publisher.runtime.sessions import obstacle
from publisher.targets.block_forms import BLOCK_FORMS
from publisher.targets.providers import TARGETS
from tests.building import manifest_of, write_recipe
from tests.drawing import PROMPT, SAME_IN_FP16, STEPS, built, draw, psnr, torch_pipeline
from tests.models import make_pipeline

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
# A comma-separated list of further targets whose provider is installed here, such as `directml` or `cuda`.
INSTALLED = [name for name in os.environ.get("PUBLISHER_TEST_TARGETS", "").split(",") if name]
TRANSFORMERS = ["flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium"]


def environment_for(target):
    """These packages replace or extend onnxruntime, so each lies in a folder of its own."""
    if target in INSTALLED:
        assert obstacle(TARGETS[target]) is None
        return {}
    if sys.platform != "linux":
        pytest.skip("these providers are set up for Linux")
    packages = ROOT / f".venv-{target}"
    assert packages.is_dir(), "run `make test-slow`, which installs the provider"
    if target == "openvino":
        return {"PYTHONPATH": str(packages)}
    vulkan = ROOT / ".venv-lavapipe"
    return {
        "PYTHONPATH": str(packages),
        "LD_LIBRARY_PATH": str(vulkan / "lib"),
        "VK_ICD_FILENAMES": str(next(vulkan.glob("share/vulkan/icd.d/lvp_*.json"))),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }


def require_native_checks(folder, source, target, variants, **fields):
    variants = {f"v{number}": variant | {"target": target} for number, variant in enumerate(variants)}
    recipe = write_recipe(folder, source, variants, **fields)
    command = [sys.executable, "-m", "publisher", "build", recipe, "-o", folder / "out"]
    subprocess.run(command, env=os.environ | environment_for(target), check=True)
    for tag in variants:
        checks = [each["check"] for each in manifest_of(folder / "out" / tag)["components"].values()]
        assert {(check["provider"], check["native"]) for check in checks} == {
            (TARGETS[target].provider, True)
        }


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base", "wide", *TRANSFORMERS])
@pytest.mark.parametrize("target", INSTALLED or ["openvino", "webgpu"])
def test_passes_the_gate_on_the_real_provider(tiny, tmp_path, target, family):
    # The wide UNet has the channel counts that BiasSplitGelu and BiasAdd need.
    wide = {"block_out_channels": [320, 32, 32]}
    source = make_pipeline("sd15", tmp_path / "source", unet=wide) if family == "wide" else tiny(family)
    require_native_checks(tmp_path, source, target, [{"precision": "fp32"}, {"precision": "fp16"}])


@pytest.mark.parametrize("family", ["sdxl-base", *TRANSFORMERS] if INSTALLED else ["z-image-turbo"])
@pytest.mark.parametrize("target", INSTALLED or ["openvino", "webgpu"])
def test_weights_in_blocks_pass_on_the_real_provider(tiny, tmp_path, target, family):
    form = BLOCK_FORMS[target]
    precisions = [each for each in form.precisions if each != "bf16" or family in TRANSFORMERS]
    # Four bits come with eight for the text encoder and the sensitive layers.
    variants = [{"precision": each, "weights": "int4"} for each in precisions]
    require_native_checks(tmp_path, tiny(family), target, variants)


@pytest.mark.parametrize("family", TRANSFORMERS)
@pytest.mark.parametrize("target", [name for name in INSTALLED if "bf16" in TARGETS[name].precisions])
def test_bf16_passes_on_the_real_provider(tiny, tmp_path, target, family):
    fixed = {"size": "64x96", "batch": 1}
    require_native_checks(
        tmp_path, tiny(family), target, [{"precision": "bf16"}, {"precision": "bf16"} | fixed]
    )


@pytest.mark.parametrize("family", ["sd15", "sdxl-base"])
@pytest.mark.parametrize("target", INSTALLED)
def test_a_controlnet_passes_on_the_real_provider(tiny, controlnet, tmp_path, target, family):
    controlnets = {"canny": {"path": str(controlnet(family))}}
    require_native_checks(tmp_path, tiny(family), target, [{"precision": "fp16"}], controlnets=controlnets)


@pytest.mark.skipif(
    sys.platform != "linux" or bool(INSTALLED), reason="`make test-slow` sets these up on Linux"
)
@pytest.mark.parametrize("packages", [".venv-openvino-plugin", ".venv-openvino"])
def test_openvinos_plugin_and_its_older_wheel_draw_and_list_their_devices(tiny, tmp_path, packages):
    def run(*arguments):
        command = [sys.executable, Path(__file__).with_name("as_intel.py"), *arguments]
        environment = os.environ | {"PYTHONPATH": str(ROOT / packages)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    folder = built(tiny("sd21"), target="openvino", precision="fp16")
    options = ["--prompt", PROMPT, "--seed", "7", "--steps", str(STEPS), "-o", tmp_path / "out.png"]
    drawing = run("generate", folder, *options, "--profile")
    assert "OpenVINOExecutionProvider" in drawing.stdout, drawing.stderr
    with Image.open(tmp_path / "out.png") as picture:
        assert psnr(picture, draw(torch_pipeline(tiny("sd21")))[0]) > SAME_IN_FP16
    assert (
        "OpenVINO has no device TPU. Choose from: CPU"
        in run("generate", folder, *options, "--device", "TPU").stderr
    )


@pytest.mark.skipif(bool(INSTALLED), reason="it is about the providers that `make test-slow` sets up")
def test_int8_passes_on_openvinos_provider(tiny, tmp_path):
    require_native_checks(tmp_path, tiny("sd15"), "openvino", [{"precision": "int8"}], components=["unet"])
