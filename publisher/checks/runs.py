"""Opens a written graph for checking: on its own provider, or on the CPU in the provider's place."""

import platform
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass

from publisher.arrays import Arrays
from publisher.build_key import tool_versions
from publisher.checks.emulation import PEAKS, emulate_fp16
from publisher.graph.emitter import dtype_of
from publisher.graph.passes.expansion import ExpansionPass
from publisher.runtime.graphs import Graph, OnnxGraph, OpenVinoGraph
from publisher.runtime.sessions import CPU_PROVIDER, import_onnxruntime
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target


def expose(graph: ir.Graph, names: Collection[str]) -> bool:
    """Make an output of each of these values that lies inside the graph, and say whether there was one."""
    inner = [
        value
        for node in graph
        for value in node.outputs
        if value.name in names and not value.is_graph_output()
    ]
    graph.outputs.extend(inner)
    return bool(inner)


def _in_own_types(model: ir.Model, graph: Graph) -> Graph:
    types = {value.name: dtype_of(value).numpy() for value in model.graph.inputs}
    return lambda inputs: graph({name: array.astype(types[name]) for name, array in inputs.items()})


def lean_options(*, optimized: bool) -> Any:
    """For a CPU session that holds its weights once: in the graph's own order, with no packed copies."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.disable_prepacking", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Emulation makes several copies of each activation, and an arena would keep room for all sizes.
        options.enable_cpu_mem_arena = False
    return options


def _session(
    path: Path, changed: ir.Model | None, target: Target, settings: Mapping[str, str], *, optimized: bool
) -> Graph:
    """Of the file itself, or of a changed graph over the same external data."""
    if changed is not None:
        NameFixPass()(changed)
    return OnnxGraph(
        path,
        target,
        provider_options=settings,
        options=lean_options(optimized=optimized) if target.provider == CPU_PROVIDER else None,
        changed=None if changed is None else ir.to_proto(changed).SerializeToString(),
    )


def runtime_identity(target: Target, native: bool) -> list[object]:
    """What a graph's results on this machine depend on, besides the graph and our own code."""
    onnxruntime = import_onnxruntime()
    processor = np.show_config("dicts").get("SIMD Extensions")
    identity = [
        onnxruntime.__version__,
        onnxruntime.get_available_providers(),
        platform.machine(),
        processor,
        native,
    ]
    if native and target.provider != CPU_PROVIDER:
        hardware = (each.device for each in onnxruntime.get_ep_devices() if each.ep_name == target.provider)
        identity += [
            tool_versions(target.package),
            [(device.vendor_id, device.device_id) for device in hardware],
        ]
    return identity


def native_graph(path: Path, target: Target, exposed: Collection[str] = (), *, exact: bool = False) -> Graph:
    model = ir.load(path)
    changed = expose(model.graph, exposed)
    settings = target.exact_options if exact else {}
    return _in_own_types(model, _session(path, model if changed else None, target, settings, optimized=True))


def converted_graph(path: Path, converted: Path) -> Graph:
    """The OpenVINO IR that was made from the ONNX graph at `path`."""
    return _in_own_types(ir.load(path), OpenVinoGraph(converted, device="CPU"))


class EmulatedGraph:
    """Fused operators expanded and fp16 emulated. `peaks` has each module's peak in the last run."""

    def __init__(self, path: Path, exposed: Collection[str] = (), *, measuring: bool = True) -> None:
        model = ir.load(path)
        expose(model.graph, exposed)
        ExpansionPass(["LayerNormalization"])(model)
        self._modules = emulate_fp16(model.graph, measuring=measuring)
        # The optimizer would undo the rounding, and copy every weight.
        self._graph = _in_own_types(model, _session(path, model, TARGETS["cpu"], {}, optimized=False))
        self.peaks: dict[str, float] = {}

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        outputs, self.peaks = self._graph(inputs), {}
        for module, peak in zip(self._modules, outputs.pop(PEAKS, ()), strict=True):
            self.peaks[module] = max(self.peaks.get(module, 0), float(peak))
        return outputs
