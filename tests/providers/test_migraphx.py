"""`migraphx` variants on MIGraphX's own parser and its reference target, which needs no GPU."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers

from publisher.artifact.reading import read_manifest
from publisher.checks.gate import relative_error
from publisher.precisions import PRECISIONS
from publisher.runtime.drawing import Request
from publisher.runtime.generation import generate
from publisher.runtime.models import Model
from tests.building import build, changed_copy, graph_of, run
from tests.drawing import PROMPT, built, draw, psnr, torch_pipeline

LIBRARIES = Path(__file__).parents[2] / ".venv-migraphx/usr/lib/x86_64-linux-gnu"
FP16 = {"target": "migraphx", "precision": "fp16"}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LIBRARIES.is_dir(), reason="`make test-slow` unpacks MIGraphX on x86-64 Debian"),
]


def on_migraphx(artifact, component, inputs):
    """MIGraphX needs a newer C library than the system's, so Python starts under that library's loader."""
    path = f"{LIBRARIES}:{LIBRARIES}/migraphx/lib"
    python = [LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", path, sys.executable]
    script, model = Path(__file__).parent / "migraphx/infer.py", artifact / component / "model.onnx"
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "inputs.npz"), Path(folder, "outputs.npz")]
        np.savez(files[0], **inputs)
        subprocess.run([*python, script, model, *files], check=True)
        names = [output.name for output in graph_of(artifact, component).graph.output]
        with np.load(files[1]) as outputs:
            return dict(zip(names, outputs.values(), strict=True))


class MigraphxModel(Model):
    def open_graph(self, name, traces):
        return functools.partial(on_migraphx, self.folder, name)


@pytest.mark.parametrize(
    "family", ["sdxl-base", "flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium"]
)
def test_it_draws_diffusers_picture(tiny, family):
    folder = built(tiny(family), **FP16)
    manifest, guidance = read_manifest(folder), 0 if family == "z-image-turbo" else 1
    model = MigraphxModel(folder, manifest, (*manifest.components,), "tiny")
    length = {} if family == "sdxl-base" else {"max_sequence_length": 32}
    request = Request(
        PROMPT, (7,), size=(48, 32), steps=1, guidance=guidance, prompt_length=32 if length else None
    )
    arguments = {"width": 48, "height": 32, "num_inference_steps": 1, "guidance_scale": guidance}
    expected = draw(torch_pipeline(tiny(family)), **arguments, **length)[0]
    assert psnr(generate(model, request)[0].image, expected) > 40


def unet_inputs(artifact):
    """Noise, for one picture and 8 of all else that is free."""
    random, inputs = np.random.default_rng(0), {}
    for port in read_manifest(artifact).components["unet"].inputs:
        shape = [1, *(each if isinstance(each, int) else 8 for each in port.shape[1:])]
        inputs[port.name] = random.standard_normal(shape).astype(port.dtype)
    return inputs


def test_a_group_norm_of_an_activation_whose_square_passes_fp16(tiny):
    folder = built(tiny("sd15"), **FP16)
    inputs = unet_inputs(folder)
    inputs["sample"][0, 0, 3, 3] = 4000
    unet = diffusers.UNet2DConditionModel.from_pretrained(tiny("sd15") / "unet").requires_grad_(False)
    expected = unet(**{name: torch.from_numpy(each).float() for name, each in inputs.items()}).sample
    result = on_migraphx(folder, "unet", inputs)["out_sample"]
    assert relative_error(result, expected.numpy()) < PRECISIONS["fp16"].tolerance


def test_a_layer_norm_of_one(tiny, tmp_path):
    def enlarge(tensors):
        next(each for name, each in tensors.items() if "position_embedding" in name)[:, 3] = 800

    source = changed_copy(tiny("sd15"), tmp_path / "source", "text_encoder/model.safetensors", enlarge)
    folder = build(tmp_path, source, FP16, check="none", components=["text_encoder"])
    tokens = np.arange(9, dtype=np.int32)[None]
    encoder = transformers.CLIPTextModel.from_pretrained(source / "text_encoder").requires_grad_(False)
    expected = encoder(torch.from_numpy(tokens)).last_hidden_state.numpy()
    result = on_migraphx(folder, "text_encoder", {"input_ids": tokens})["last_hidden_state"]
    assert relative_error(result, expected) < PRECISIONS["fp16"].tolerance


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_4_bit_weights_mean_what_they_do_in_onnxruntime(tiny, precision):
    folder = built(tiny("sdxl-base"), target="migraphx", precision=precision, weights="int4")
    inputs = unet_inputs(folder)
    result, expected = on_migraphx(folder, "unet", inputs), run(folder, "unet", **inputs)
    assert relative_error(result["out_sample"], expected["out_sample"]) < PRECISIONS[precision].tolerance
