"""TensorRT-RTX's own parser and builder take our graphs. Running an engine needs an RTX GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.drawing import built

LIBRARIES = Path(__file__).parents[2] / ".venv-tensorrt-rtx"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LIBRARIES.is_dir(), reason="`make test-slow` installs TensorRT-RTX on Linux"),
]


@pytest.mark.parametrize(
    ("family", "variant", "components"),
    [
        ("sd21", {"int64_inputs": True}, ("text_encoder", "unet", "vae_encoder", "vae_decoder")),
        ("sdxl-base", {"weights": "int4"}, ("text_encoder_2", "unet")),
        ("flux1-dev", {"precision": "bf16"}, ("text_encoder_2", "transformer")),
        ("flux2-klein-4b", {"weights": "int4"}, ("text_encoder", "transformer")),
        ("z-image-turbo", {}, ("transformer",)),
        ("sd35-medium", {"size": 64, "batch": 1}, ("transformer",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_builds_an_engine(tiny, family, variant, components):
    artifact = built(tiny(family), **{"target": "tensorrt-rtx", "precision": "fp16"} | variant)
    models = [artifact / name / "model.onnx" for name in components]
    command = [sys.executable, Path(__file__).parent / "tensorrt_rtx/compile.py", *models]
    sizes = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(LIBRARIES)}).split()
    assert len(sizes) == len(models) and min(map(int, sizes)) > 10_000
