"""Variants on their real providers. `make test-slow` installs OpenVINO's and a software WebGPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from publisher.runtime.sessions import obstacle
from publisher.targets.providers import TARGETS
from tests.building import manifest_of, write_recipe
from tests.models import make_pipeline

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
# A comma-separated list of further targets whose provider is installed here, such as `directml` or `cuda`.
INSTALLED = [name for name in os.environ.get("PUBLISHER_TEST_TARGETS", "").split(",") if name]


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


@pytest.mark.parametrize(
    "family",
    ["sd15", "sd21", "sdxl-base", "wide", "flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium"],
)
@pytest.mark.parametrize("target", INSTALLED or ["openvino", "webgpu"])
def test_passes_the_gate_on_the_real_provider(tiny, tmp_path, target, family):
    # The wide UNet has the channel counts that BiasSplitGelu and BiasAdd need.
    wide = {"block_out_channels": [320, 32, 32]}
    source = make_pipeline("sd15", tmp_path / "source", unet=wide) if family == "wide" else tiny(family)
    variants = {precision: {"target": target, "precision": precision} for precision in ("fp32", "fp16")}
    command = [
        sys.executable,
        "-m",
        "publisher",
        "build",
        write_recipe(tmp_path, source, variants),
        "-o",
        tmp_path / "out",
    ]
    subprocess.run(command, env=os.environ | environment_for(target), check=True)
    for tag in variants:
        checks = [
            component["check"] for component in manifest_of(tmp_path / "out" / tag)["components"].values()
        ]
        assert {(check["provider"], check["native"]) for check in checks} == {
            (TARGETS[target].provider, True)
        }
