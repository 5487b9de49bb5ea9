import json
import tracemalloc

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from publisher.artifact.onnx_outline import read_outline
from publisher.cli.main import main
from tests.building import build


def save(folder, body, inputs="float[1,4] x", opset=17):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1, "acme": 1]>'
    onnx.save(
        onnx.parser.parse_model(f"{header} g ({inputs}) => (float[1,4] y) {{ {body} }}"),
        folder / "model.onnx",
    )
    return folder / "model.onnx"


def inspect(path, *options):
    result = CliRunner().invoke(main, ["inspect", str(path), "--json", *options])
    findings = [finding for report in json.loads(result.stdout) for finding in report["findings"]]
    assert all(finding["effect"] and finding["remedy"] for finding in findings)
    assert result.exit_code == any(finding["level"] == "error" for finding in findings)
    return [(finding["level"], finding["problem"]) for finding in findings if finding["level"] != "note"]


@pytest.mark.parametrize(
    ("body", "inputs", "target", "level", "problem"),
    [
        (
            "y = Add(x, timestep)",
            "float[1,4] x, float timestep",
            "cpu",
            "warning",
            "Input timestep is a scalar",
        ),
        ("y = Cast<to=1>(x)", "double[1,4] x", "cuda", "warning", "Input x is float64"),
        (
            "y = RandomNormalLike(x)",
            "float[1,4] x",
            "cpu",
            "warning",
            "RandomNormalLike draws random numbers",
        ),
        ("y = ReduceL2(x)", "float[1,4] x", "coreml", "warning", "coreml lacks ReduceL2"),
        ("y = acme.Magic(x)", "float[1,4] x", "cpu", "error", "acme.Magic is a custom operator"),
        ("y = com.microsoft.NhwcConv(x, x)", "float[1,4] x", "cpu", "error", "cpu lacks NhwcConv (1 node)"),
        ("y = com.microsoft.MultiHeadAttention(x)", "float[1,4] x", "cpu", "error", "with packed inputs"),
        (
            "y = com.microsoft.MultiHeadAttention<unidirectional=1>(x, x, x)",
            "float[1,4] x",
            "directml",
            "error",
            "causal",
        ),
        (
            "y = com.microsoft.MultiHeadAttention(x, x, x)",
            "float[1,4] x",
            "coreml",
            "warning",
            "coreml lacks Multi",
        ),
        (
            "y = com.microsoft.MultiHeadAttention(x, x, x)",
            "float[1,4] x",
            "generic",
            "error",
            "generic lacks Multi",
        ),
        (
            "y = com.microsoft.BiasSplitGelu(x, b)",
            "float[1,4] x, float[3072] b",
            "cuda",
            "error",
            "3072 wide",
        ),
        (
            "y = com.microsoft.GroupNorm(x, g, g)",
            "float16[1,4] x, float16[4] g",
            "cuda",
            "error",
            "fp32 gamma",
        ),
        (
            "y = com.microsoft.MultiHeadAttention<num_heads=8>(x, x, x)",
            "float16[1,4,1280] x",
            "cuda",
            "warning",
            "size 160",
        ),
    ],
)
def test_findings(tmp_path, body, inputs, target, level, problem):
    ((found_level, found),) = inspect(save(tmp_path, body, inputs), "--target", target)
    assert found_level == level and problem in found


def test_an_opset_that_the_target_has_no_kernels_for(tmp_path):
    path = save(tmp_path, "y = Pad(x, p)", "float[1,4] x, int64[4] p", opset=21)
    assert inspect(path, "--target", "cuda") == [("warning", "cuda lacks Pad at opset 21 (1 node)")]
    assert inspect(path, "--target", "directml") == [("warning", "Opset 21 is past directml's newest, 20")]
    assert inspect(path) == []


def test_an_artifact_is_held_against_its_own_target_and_its_files(tiny, tmp_path):
    artifact = build(tmp_path, tiny("vae"), {"precision": "fp16", "target": "cuda"}, check="none")
    assert inspect(artifact) == []
    assert any("cpu lacks GroupNorm" in problem for _, problem in inspect(artifact, "--target", "cpu"))
    (artifact / "vae_decoder/weights.pb").unlink()
    (artifact / "vae_encoder/weights.pb").write_bytes(b"short")
    (_, missing), (_, truncated) = inspect(artifact)
    assert missing == "External data is missing: weights.pb" and "truncated: 5 of" in truncated
    text = CliRunner().invoke(main, ["inspect", str(artifact)]).output
    assert (
        "sample: float16 [batch_size, 3, sample_height, sample_width]" in text
        and "MultiHeadAttention" in text
    )


def test_embedded_weights_are_not_loaded(tmp_path):
    model = onnx.load(save(tmp_path, "y = Add(x, w)"))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.ones(size, np.float32), name)
        for name, size in (("w", 2**22), ("small", 2))
    )
    onnx.save(model, tmp_path / "model.onnx")
    tracemalloc.start()
    outline = read_outline(tmp_path / "model.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    model.graph.initializer[0].ClearField("raw_data")
    assert outline == model and peak < 2**20


@pytest.mark.parametrize(
    "data", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x08\x08\x3a\xff\x7f"]
)
def test_what_is_no_model_gets_a_message(tmp_path, data):
    (tmp_path / "model.onnx").write_bytes(data)
    result = CliRunner().invoke(main, ["inspect", str(tmp_path)])
    assert result.exit_code == 1 and "is not a whole ONNX model" in result.output
