"""Graphs that a runtime compiles for each set of shapes, and keeps in the cache."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import publisher
from publisher.cli.main import main
from publisher.errors import PublisherError
from publisher.runtime import graphs, openvino_graphs
from publisher.runtime.engines import CompiledGraph
from publisher.runtime.sessions import CPU_PROVIDER
from publisher.targets.providers import TARGETS
from tests import models
from tests.building import build
from tests.drawing import IR, SAME_IN_FP16, SAME_IN_FP32, built, draw, psnr, torch_pipeline


@pytest.fixture
def opened(monkeypatch):
    """The CPU provider in TensorRT's place. Lists each session's options and its inputs' shapes."""
    sessions, open_session = [], graphs.open_session

    def on_cpu(model, target, options, provider_options):
        session = open_session(model, TARGETS["cpu"], options)
        sessions.append((provider_options, [each.shape for each in session.get_inputs()]))
        return session

    monkeypatch.setitem(TARGETS, "tensorrt", dataclasses.replace(TARGETS["tensorrt"], provider=CPU_PROVIDER))
    monkeypatch.setattr(graphs, "open_session", on_cpu)
    return sessions


def test_each_size_and_each_fine_tune_has_its_own_engine(tiny, opened, tmp_path):
    def engines(artifact, *widths):
        opened.clear()
        pipeline = publisher.load_pipeline(artifact)
        pictures = [draw(pipeline, width=width, height=32)[0] for width in widths]
        unets = [(options, shapes) for options, shapes in opened if len(shapes) == 3]
        return (
            pictures,
            [options["trt_engine_cache_path"] for options, _ in unets],
            [each[1] for each in unets],
        )

    pictures, folders, shapes = engines(built(tiny("sd21"), target="tensorrt"), 32, 32, 48, 32)
    assert [each[0] for each in shapes] == [[2, 4, 4, 4], [2, 4, 4, 6], [2, 4, 4, 4]]
    assert folders[0] == folders[2] != folders[1] and Path(folders[0]).is_dir()
    assert psnr(pictures[2], draw(torch_pipeline(tiny("sd21")), width=48, height=32)[0]) > SAME_IN_FP32
    assert engines(built(tiny("sd21"), target="tensorrt"), 32)[1] == folders[:1]
    tuned = build(
        tmp_path, models.make_pipeline("sd21", tmp_path / "source", 1), {"target": "tensorrt"}, check="none"
    )
    assert engines(tuned, 32)[1][0] not in folders


def test_what_a_failed_use_left_is_not_used_again_and_clean_takes_the_rest(empty_cache):
    found = []

    def open_for(shapes, folder):
        found.append([file.name for file in folder.iterdir()])
        (folder / "engine").write_text("engine")
        if len(found) == 1:
            raise KeyboardInterrupt
        return dict

    with pytest.raises(KeyboardInterrupt):
        CompiledGraph("unet", "key", open_for)({"x": np.zeros(1)})
    for _ in range(2):
        CompiledGraph("unet", "key", open_for)({"x": np.zeros(1)})
    assert found == [[], [], ["engine"]]
    assert CliRunner().invoke(main, ["clean", "cache", "--yes"]).exit_code == 0
    assert not list(empty_cache.glob("engines/*"))


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "file"))
    graph = CompiledGraph("unet", "key", lambda shapes, folder: lambda inputs: {"folder": folder})
    assert graph({"x": np.zeros(1)}) == {"folder": None}


def test_a_folders_name_stays_whole_inside_json():
    folder = Path('C:\\Users\\"Zoë"')
    config = json.loads(TARGETS["openvino"].options_for_engines(folder)["load_config"])
    assert config["GPU"]["CACHE_DIR"] == config["NPU"]["CACHE_DIR"] == str(folder)


@pytest.fixture
def intel_devices(monkeypatch):
    """OpenVINO with two GPUs and an NPU, each really its CPU. Lists what it is asked to compile."""
    core, asked = openvino_graphs.openvino_core(), []

    class Core:
        available_devices = ("CPU", "GPU.0", "GPU.1", "NPU")
        read_model = core.read_model

        def compile_model(self, model, device, config):
            asked.append((device, model.is_dynamic(), config))
            return core.compile_model(model, "CPU", config | {"INFERENCE_PRECISION_HINT": "f32"})

    for module in ("openvino_graphs", "models"):
        monkeypatch.setattr(f"publisher.runtime.{module}.openvino_core", Core)
    return asked


@pytest.mark.parametrize(("device", "used"), [(None, "GPU.0"), ("npu", "NPU"), ("GPU.1", "GPU.1")])
def test_ir_reaches_a_gpu_or_an_npu_with_fixed_shapes_and_a_cache(tiny, intel_devices, device, used):
    pipeline = publisher.load_pipeline(built(tiny("sd21"), **IR), device=device)
    assert psnr(draw(pipeline)[0], draw(torch_pipeline(tiny("sd21")))[0]) > SAME_IN_FP16
    assert {(name, is_dynamic) for name, is_dynamic, _ in intel_devices} == {(used, False)}
    assert all(list(Path(config["CACHE_DIR"]).glob("*.blob")) for *_, config in intel_devices)
    assert not any("INFERENCE_PRECISION_HINT" in config for *_, config in intel_devices)


def test_a_gpu_computes_an_fp32_variant_in_fp32(tiny, intel_devices):
    artifact = built(tiny("sd21"), **IR | {"precision": "fp32"})
    draw(publisher.load_pipeline(artifact))
    assert {config["INFERENCE_PRECISION_HINT"] for *_, config in intel_devices} == {"f32"}
    with pytest.raises(PublisherError, match=r"no device TPU\. Choose from: CPU, GPU\.0"):
        publisher.load_pipeline(artifact, device="TPU")
