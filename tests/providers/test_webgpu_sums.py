"""The estimate of what sums in fp16 cost, against WebGPU's real kernels with their fp32 sums turned off."""

import os
import subprocess
import sys

import numpy as np
import pytest

from publisher.checks.gate import relative_error
from publisher.checks.runs import EmulatedGraph
from tests import models
from tests.building import build, manifest_of
from tests.providers.test_providers import environment_for

pytestmark = pytest.mark.slow
_RUN = """
import sys, numpy, pathlib
from publisher.runtime.graphs import OnnxGraph
from publisher.targets.providers import TARGETS

model, file = map(pathlib.Path, sys.argv[1:])
inputs = dict(numpy.load(file))
settings = [{"enableMatmulFp32Accumulation": on} for on in "01"]
graphs = [OnnxGraph(model, TARGETS["webgpu"], provider_options=each) for each in settings]
numpy.savez(file, *(graph(inputs)["out_sample"] for graph in graphs))
"""


def test_the_estimate_is_near_the_real_error_and_on_the_card(tmp_path):
    source = models.make_pipeline("sd15", tmp_path / "source", unet={"block_out_channels": [320, 32, 32]})
    artifact = build(tmp_path, source, {"precision": "fp16", "target": "webgpu"}, components=["unet"])
    model, random = artifact / "unet/model.onnx", np.random.default_rng(0)
    width = manifest_of(artifact)["components"]["unet"]["inputs"][2]["shape"][-1]
    inputs = {
        "sample": random.standard_normal((1, 4, 8, 8)).astype(np.float16),
        "timestep": np.float32([500]),
        "encoder_hidden_states": random.standard_normal((1, 77, width)).astype(np.float16),
    }
    np.savez(tmp_path / "arrays.npz", **inputs)
    command = [sys.executable, "-c", _RUN, model, tmp_path / "arrays.npz"]
    subprocess.run(command, env=os.environ | environment_for("webgpu"), check=True)
    with np.load(tmp_path / "arrays.npz") as results:
        real = relative_error(*results.values())
    emulated = (EmulatedGraph(model, fp16_sums=sums)(inputs)["out_sample"] for sums in (True, False))
    assert relative_error(*emulated) == pytest.approx(real, rel=0.35)

    check = manifest_of(artifact)["components"]["unet"]["check"]
    assert check["fp16_sums_error"] > 2 * check["relative_error"]
    assert "in a browser that adds up in fp16" in (artifact / "README.md").read_text("utf-8")
