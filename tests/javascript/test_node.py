"""Variants in onnxruntime-node."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.drawing import SAME_IN_FP32, built, snippets
from tests.providers import foreign

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def in_node(model, inputs):
    given = {
        name: {"type": each.dtype.name, "dims": each.shape, "data": each.ravel().tolist()}
        for name, each in inputs.items()
    }
    command = ["node", HERE / "run.mjs", "cpu", model]
    outputs = json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))
    return {
        name: np.array(each["data"], each["type"]).reshape(each["dims"]) for name, each in outputs.items()
    }


@pytest.mark.parametrize(
    ("family", "target"),
    [("sd15", "cpu"), ("sdxl-base", "generic"), ("sd21", "webgpu"), ("flux1-dev", "cpu")],
)
def test_it_draws_diffusers_picture_with_int64_inputs(tiny, family, target):
    artifact = built(tiny(family), target=target, int64_inputs=True)
    assert foreign.psnr_from_text(in_node, tiny(family), artifact) > SAME_IN_FP32


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cards_snippet(tiny, precision, tmp_path):
    artifact = built(tiny("vae"), precision=precision)
    ((_, code),) = snippets((artifact / "README.md").read_text("utf-8"), "With JavaScript")
    (tmp_path / "snippet.mjs").write_text(code)
    (tmp_path / "model").symlink_to(artifact)
    (tmp_path / "node_modules").symlink_to(HERE / "node_modules")
    assert subprocess.check_output(["node", "snippet.mjs"], cwd=tmp_path, text=True) == "1x3x512x512\n"
