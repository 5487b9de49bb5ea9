"""int8 and bf16 for OpenVINO."""

from collections import Counter

import openvino
import pytest

import publisher
from publisher.builder import built_component
from publisher.errors import PublisherError
from publisher.runtime import openvino_graphs
from tests.building import build, manifest_of
from tests.drawing import draw, psnr, torch_pipeline

IR = {"target": "openvino", "format": "openvino", "safety_checker": False}


def precisions_of(artifact):
    return {name: each["precision"] for name, each in manifest_of(artifact)["components"].items()}


def test_int8_runs_on_openvinos_integer_kernels_and_draws(tiny, tmp_path):
    artifact = build(tmp_path, tiny("sd15"), IR | {"precision": "int8"})
    assert [precisions_of(artifact)[name] for name in ("unet", "vae_decoder")] == ["int8", "bf16"]
    check = manifest_of(artifact)["components"]["unet"]["check"]
    assert check["provider"] == "OpenVINO CPU" and check["unrounded_error"] < 1e-4
    assert 5e-3 < check["relative_error"] <= 6e-2

    compiled = openvino_graphs.openvino_core().compile_model(artifact / "unet/openvino_model.xml", "CPU")
    nodes = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    kernels = Counter((node["layerType"].astype(str), node["runtimePrecision"].astype(str)) for node in nodes)
    assert kernels["Convolution", "u8"] > 10 and kernels["FullyConnected", "u8"] > 10
    assert psnr(draw(publisher.load_pipeline(artifact))[0], draw(torch_pipeline(tiny("sd15")))[0]) > 25


def test_a_decoder_that_would_lose_too_much_stays_wide(tiny, tmp_path, monkeypatch):
    parts = {"components": ["unet", "vae_decoder"], "precision": "bf16"}
    narrow = build(tmp_path, tiny("sd21"), IR | parts)
    reached = manifest_of(narrow)["components"]["vae_decoder"]["check"]["psnr"]
    assert precisions_of(narrow) == {"unet": "bf16", "vae_decoder": "bf16"} and reached >= 45
    monkeypatch.setattr(built_component, "LEAST_DECODER_PSNR", reached + 1)
    assert precisions_of(build(tmp_path, tiny("sd21"), IR | parts))["vae_decoder"] == "fp16"
    monkeypatch.undo()
    assert precisions_of(build(tmp_path, tiny("sd21"), IR | parts, check="none"))["vae_decoder"] == "fp16"


@pytest.mark.parametrize("family", ["sd15", pytest.param("z-image-turbo", marks=pytest.mark.slow)])
def test_only_a_bf16_graph_is_computed_in_bf16_and_the_card_says_if_that_was_emulated(
    tiny, tmp_path, monkeypatch, family
):
    artifact = build(tmp_path, tiny(family), IR | {"precision": "bf16"})
    name = "unet" if family == "sd15" else "transformer"
    check = manifest_of(artifact)["components"][name]["check"]
    assert check["native"] == openvino_graphs.cpu_has_bf16() and check["relative_error"] > 5e-3

    hints, compile_model = [], openvino.Core.compile_model

    def noting(core, model, device, config):
        hints.append(config["INFERENCE_PRECISION_HINT"])
        return compile_model(core, model, device, config | {"INFERENCE_PRECISION_HINT": "f32"})

    monkeypatch.setattr(openvino.Core, "compile_model", noting)
    monkeypatch.setattr(openvino_graphs, "cpu_has_bf16", lambda: True)
    for component in (name, "vae_encoder"):
        openvino_graphs.OpenVinoGraph(artifact / component / "openvino_model.xml")
    assert hints == ["bf16", "f32"]


def test_bf16_needs_ir(tiny, tmp_path):
    with pytest.raises(PublisherError, match="bf16 needs `format: openvino`"):
        build(tmp_path, tiny("sd15"), {"target": "openvino", "precision": "bf16"})
