import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from publisher.runtime import graphs, sessions
from publisher.runtime.sessions import ProviderError, is_available, open_session
from publisher.targets.providers import TARGETS


@pytest.fixture
def doubler(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> doubler (float[n] x) => (float[n] y) { y = Add(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_missing_provider_names_its_package(doubler):
    assert is_available(TARGETS["cpu"])
    assert not is_available(TARGETS["migraphx"])
    with pytest.raises(ProviderError, match="pip install onnxruntime-migraphx"):
        open_session(doubler, TARGETS["migraphx"])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_listed_provider_that_does_not_start_is_no_success(doubler, monkeypatch):
    """onnxruntime-gpu on a machine without CUDA does just this: it warns, and runs on the CPU."""
    target = TARGETS["migraphx"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [target.provider])
    monkeypatch.setattr(sessions, "_obstacles", {})
    with pytest.raises(ProviderError, match="did not start"):
        open_session(doubler, target)
    assert not is_available(target)


def test_a_target_sets_its_session_options(doubler):
    target = dataclasses.replace(TARGETS["directml"], provider=sessions.CPU_PROVIDER)
    assert open_session(doubler, target).get_session_options().enable_mem_pattern is False


def test_failures_name_the_file(doubler):
    with pytest.raises(ProviderError, match=r"model\.onnx failed to run"):
        graphs.OnnxGraph(doubler, TARGETS["cpu"])({"x": np.zeros(1, np.int8)})
    doubler.write_text("not a graph")
    with pytest.raises(ProviderError, match=r"cannot load .*model\.onnx"):
        graphs.OnnxGraph(doubler, TARGETS["cpu"])


@pytest.fixture
def cuda(monkeypatch):
    """The CUDA provider if it is here; else the CPU in its place, which still tries the bookkeeping."""
    if not is_available(TARGETS["cuda"]):
        allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type

        def open_on_cpu(model, target, options, provider_options):
            session = open_session(model, TARGETS["cpu"], options)
            session.get_provider_options = lambda: {target.provider: {}}
            return session

        monkeypatch.setattr(graphs, "open_session", open_on_cpu)
        monkeypatch.setattr(
            onnxruntime.OrtValue,
            "ortvalue_from_shape_and_type",
            lambda shape, kind, *device: allocate(shape, kind),
        )
    return TARGETS["cuda"]


def test_bound_buffers_serve_each_shape_and_never_change_an_earlier_result(doubler, cuda):
    graph = graphs.open_onnx_graph(doubler, cuda)
    sizes = [*range(1, graphs.MAX_CAPTURED_SHAPES + 3)] * 4
    inputs = [np.arange(size, dtype=np.float32) + call for call, size in enumerate(sizes)]
    results = [graph({"x": x})["y"] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, 2 * x)


def test_ctrl_c_works_after_another_thread_has_freed_an_openvino_graph(doubler):
    script = f"""
import pathlib, signal, threading
from publisher.runtime.openvino_graphs import OpenVinoGraph
held = [OpenVinoGraph(pathlib.Path({str(doubler)!r}))]
(thread := threading.Thread(target=held.clear)).start()
thread.join()
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
"""
    handling = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    assert subprocess.check_output([sys.executable, "-c", handling + script], text=True) == "interrupted\n"
