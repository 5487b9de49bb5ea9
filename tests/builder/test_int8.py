from collections import Counter

import pytest

from publisher.errors import BuildError, CheckError
from publisher.quantization import calibration, layer_choice
from publisher.template import ActivationGrids
from tests import models
from tests.building import build, changed_copy, graph_of, manifest_of

INT8 = {"precision": "int8"}
PARTS = {"components": ["text_encoder", "unet"]}


def quantized_modules(artifact):
    nodes = graph_of(artifact, "unet").graph.node
    return {
        node.name.split("/")[0] for node in nodes if node.op_type in ("QLinearConv", "DynamicQuantizeMatMul")
    }


def test_only_the_unet_is_quantized_by_default_and_the_same_way_every_time(tiny, tmp_path):
    artifact = build(tmp_path, tiny("sd15"), INT8, **PARTS)
    manifest = manifest_of(artifact)
    assert {name: each["precision"] for name, each in manifest["components"].items()} == {
        "text_encoder": "fp32",
        "unet": "int8",
    }
    check = manifest["components"]["unet"]["check"]
    assert 5e-3 < check["relative_error"] <= 6e-2 and len(check["cases"]) == 3
    counts = Counter(node.op_type for node in graph_of(artifact, "unet").graph.node)
    assert counts["QLinearConv"] > 10 and counts["DynamicQuantizeMatMul"] > counts["MatMul"]
    assert "are int8" in (artifact / "README.md").read_text("utf-8")
    assert (
        manifest_of(build(tmp_path, tiny("sd15"), INT8, rebuild=True, **PARTS))["digest"]
        == manifest["digest"]
    )
    other = build(tmp_path, tiny("sd15"), INT8, check="none", calibration_prompts=["a cat"], **PARTS)
    assert manifest_of(other)["digest"] != manifest["digest"]


def test_a_layer_with_an_outlier_channel_stays_in_float(tiny, tmp_path):
    block = "down_blocks.0.resnets.0"

    def add_outlier(tensors):
        tensors[f"{block}.norm2.bias"][0] = 500
        tensors[f"{block}.conv2.weight"][:, 0] = 0

    source = changed_copy(tiny("sd15"), tmp_path / "source", f"unet/{models.DIFFUSERS_WEIGHTS}", add_outlier)
    modules = quantized_modules(build(tmp_path, source, INT8 | {"keep_fp32": ["unet.mid_block"]}, **PARTS))
    assert f"{block}.conv2" not in modules and "down_blocks.1.resnets.0.conv2" in modules
    assert not [module for module in modules if module.startswith("mid_block")]


def test_a_variant_with_nothing_to_quantize_is_not_called_int8(tiny, tmp_path):
    with pytest.raises(BuildError, match="nothing in int8"):
        build(tmp_path, tiny("vae"), INT8)


def test_the_gate_refuses_a_calibration_that_does_not_hold(tiny, tmp_path, monkeypatch):
    honest = layer_choice.quantized

    def clipping(*arguments):
        spec, sentence = honest(*arguments)
        narrow = ActivationGrids(input=(1e-3, 0), output=(1e-3, 128))
        return spec.model_copy(update={"quantized": dict.fromkeys(spec.quantized, narrow)}), sentence

    monkeypatch.setattr(layer_choice, "quantized", clipping)
    with pytest.raises(CheckError, match="int8 allows 6e-02"):
        build(tmp_path, tiny("sd15"), INT8, **PARTS)


@pytest.mark.parametrize(
    ("fields", "timesteps", "rows"),
    [
        ({}, [999, 799, 599, 399, 199], 4),
        (
            {"scheduler": "euler-a", "sampling": {"steps": 1, "guidance": 0, "spacing": "trailing"}},
            [999, 749, 499, 249],
            2,
        ),
        ({"scheduler": "lcm", "sampling": {"steps": 5, "guidance": 1.5}}, [999, 799, 599, 399, 199], 4),
    ],
)
def test_calibration_samples_as_the_model_does(tiny, tmp_path, monkeypatch, fields, timesteps, rows):
    seen, call = [], calibration.call

    def noting(network, role, module, inputs):
        seen.append((float(inputs["timestep"][0]), len(inputs["sample"])))
        return call(network, role, module, inputs)

    monkeypatch.setattr(calibration, "call", noting)
    build(tmp_path, tiny("sd15"), INT8, check="none", rebuild=True, **PARTS, **fields)
    assert seen[:-1] == [(timestep, rows) for timestep in timesteps]


def test_the_negative_prompt_and_the_guidance_reach_the_calibration(tiny, tmp_path):
    artifacts = (
        manifest_of(build(tmp_path, tiny("sd15"), INT8, check="none", sampling=sampling, **PARTS))
        for sampling in ({}, {"negative_prompt": "zzz zzz"}, {"guidance": 20})
    )
    assert len({manifest["files"]["unet/model.onnx"]["sha256"] for manifest in artifacts}) == 3
