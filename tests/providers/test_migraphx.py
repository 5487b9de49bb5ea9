"""`migraphx` variants on MIGraphX's own parser and its reference target, which needs no GPU."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from publisher.checks.gate import relative_error
from publisher.precisions import PRECISIONS
from tests.building import build, changed_copy, graph_of, run
from tests.drawing import built
from tests.providers import foreign

LIBRARIES = Path(__file__).parents[2] / ".venv-migraphx/usr/lib/x86_64-linux-gnu"
FP16 = {"target": "migraphx", "precision": "fp16"}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LIBRARIES.is_dir(), reason="`make test-slow` unpacks MIGraphX on x86-64 Debian"),
]


def on_migraphx(model, inputs):
    """MIGraphX needs a newer C library than the system's, so Python starts under that library's loader."""
    path = f"{LIBRARIES}:{LIBRARIES}/migraphx/lib"
    python = [LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", path, sys.executable]
    script = Path(__file__).parent / "migraphx/infer.py"
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "inputs.npz"), Path(folder, "outputs.npz")]
        np.savez(files[0], **inputs)
        subprocess.run([*python, script, model, *files], check=True)
        names = [output.name for output in graph_of(model.parents[1], model.parent.name).graph.output]
        with np.load(files[1]) as outputs:
            return dict(zip(names, outputs.values(), strict=True))


@pytest.mark.parametrize(
    "family", ["sdxl-base", "flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium"]
)
def test_it_draws_diffusers_picture(tiny, family):
    assert foreign.psnr_from_text(on_migraphx, tiny(family), built(tiny(family), **FP16)) > 40


def test_a_group_norm_of_an_activation_whose_square_passes_fp16(tiny):
    folder = built(tiny("sd15"), **FP16)
    inputs = foreign.unet_inputs(folder)
    inputs["sample"][0, 0, 3, 3] = 4000
    assert foreign.error_of(on_migraphx, tiny("sd15"), folder, "unet", inputs) < PRECISIONS["fp16"].tolerance


def test_a_layer_norm_of_one(tiny, tmp_path):
    def enlarge(tensors):
        next(each for name, each in tensors.items() if "position_embedding" in name)[:, 3] = 800

    source = changed_copy(tiny("sd15"), tmp_path / "source", "text_encoder/model.safetensors", enlarge)
    folder = build(tmp_path, source, FP16, check="none", components=["text_encoder"])
    assert foreign.error_of(on_migraphx, source, folder, "text_encoder") < PRECISIONS["fp16"].tolerance


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_4_bit_weights_mean_what_they_do_in_onnxruntime(tiny, precision):
    folder = built(tiny("sdxl-base"), target="migraphx", precision=precision, weights="int4")
    inputs = foreign.unet_inputs(folder)
    result, expected = on_migraphx(folder / "unet/model.onnx", inputs), run(folder, "unet", **inputs)
    assert relative_error(result["out_sample"], expected["out_sample"]) < PRECISIONS[precision].tolerance
