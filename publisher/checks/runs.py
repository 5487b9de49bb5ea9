"""Opens a written graph for checking: on its own provider, or on the CPU in the provider's place."""

import platform
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass

from publisher.arrays import Arrays
from publisher.build_key import tool_versions
from publisher.checks.emulation import emulate_fp16
from publisher.checks.headroom import Peaks
from publisher.checks.narrow_variances import NarrowVariancePass
from publisher.checks.onnx_slices import input_types, sliced_onnx
from publisher.checks.openvino_slices import OpenVinoLayers
from publisher.checks.slices import SlicedGraph
from publisher.graph.passes.expansion import ExpansionPass
from publisher.runtime.graphs import Graph, OnnxGraph
from publisher.runtime.sessions import CPU_PROVIDER, import_onnxruntime
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target


def expose(graph: onnx.GraphProto, names: Collection[str]) -> bool:
    """Make an output of each of these values that lies inside the graph, and say whether there was one."""
    wanted = set(names) - {output.name for output in graph.output}
    inner = [name for node in graph.node for name in node.output if name in wanted] if wanted else []
    declared = {value.name: value for value in graph.value_info if value.name in inner}
    graph.output.extend(declared.get(name) or onnx.ValueInfoProto(name=name) for name in inner)
    return bool(inner)


def _load(path: Path) -> onnx.ModelProto:
    return onnx.load(path, "protobuf", load_external_data=False)


def _has_blocks(model: onnx.ModelProto) -> bool:
    """The kernels that people get for weights in blocks need them packed."""
    return any(each.name == "block_size" for node in model.graph.node for each in node.attribute)


def lean_options(*, optimized: bool, packed: bool = False) -> Any:
    """For a CPU session in the graph's own order, which holds its weights once unless they are `packed`."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.disable_prepacking", "0" if packed else "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Emulation makes several copies of each activation, and an arena would keep room for all sizes.
        options.enable_cpu_mem_arena = False
    return options


def cpu_session(
    path: Path, changed: onnx.ModelProto | None, *, optimized: bool, packed: bool = False
) -> Graph:
    """Open the file itself on the CPU provider, or a changed graph over the same external data."""
    serialized = None if changed is None else changed.SerializeToString()
    options = lean_options(optimized=optimized, packed=packed)
    return OnnxGraph(path, TARGETS["cpu"], options=options, changed=serialized)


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


def native_graph(
    path: Path, target: Target, exposed: Collection[str] = (), *, exact: bool = False
) -> SlicedGraph:
    """The graph on its target's provider, with that provider's optimizer. Only the CPU's runs in slices."""
    model, on_cpu = _load(path), target.provider == CPU_PROVIDER
    is_changed = expose(model.graph, exposed)
    packed = _has_blocks(model)

    def open_model(part: onnx.ModelProto) -> Graph:
        return OnnxGraph(
            path,
            target,
            provider_options=target.exact_options if exact else {},
            options=lean_options(optimized=True, packed=packed) if on_cpu else None,
            changed=None if part is model and not is_changed else part.SerializeToString(),
        )

    graph = sliced_onnx(model, open_model, whole=not on_cpu)
    if len(graph.slices) > 1:
        # The file must also load as one. Without the optimizer, that maps the weights and reads none.
        cpu_session(path, None, optimized=False)
    return graph


def unoptimized_graph(path: Path, changed: onnx.ModelProto | None = None) -> SlicedGraph:
    """The graph on the CPU provider, for runs too few to win back the seconds of optimizing."""
    model = changed or _load(path)
    packed, unchanged = _has_blocks(model), None if changed else model
    return sliced_onnx(
        model,
        lambda part: cpu_session(path, None if part is unchanged else part, optimized=False, packed=packed),
    )


def converted_graph(path: Path, converted: Path) -> SlicedGraph:
    """The OpenVINO IR that was made from the ONNX graph at `path`."""
    return OpenVinoLayers(converted).sliced(input_types(_load(path).graph))


class EmulatedGraph:
    """Fused operators expanded and fp16 emulated. `peaks` has each module's peak in the last call.

    With a `target`, the peaks include what its kernels keep in fp16.
    `changed` is a graph to run in place of the file's.
    """

    def __init__(
        self,
        path: Path,
        exposed: Collection[str] = (),
        *,
        target: Target | None = None,
        measuring: bool = True,
        fp16_sums: bool = False,
        changed: onnx.ModelProto | None = None,
    ) -> None:
        proto = changed or _load(path)
        expose(proto.graph, exposed)
        model = ir.from_proto(proto)
        if target:
            NarrowVariancePass(target.fp16_variances)(model)
        ExpansionPass(["LayerNormalization"])(model)
        self._modules = emulate_fp16(model.graph, measuring=measuring, fp16_sums=fp16_sums)
        NameFixPass()(model)
        # The optimizer would undo the rounding, and copy every weight.
        self._graph = sliced_onnx(ir.to_proto(model), lambda part: cpu_session(path, part, optimized=False))
        self.peaks: Peaks = {}

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        ((outputs, self.peaks),) = self.measure_all([inputs])
        return outputs

    def measure_all(self, cases: Sequence[Mapping[str, NDArray[Any]]]) -> list[tuple[Arrays, Peaks]]:
        """The outputs and each module's peak, for each set of inputs."""
        return [(outputs, self._take_peaks(outputs)) for outputs in self._graph.run_all(cases)]

    def _take_peaks(self, outputs: Arrays) -> Peaks:
        peaks: dict[str, float] = {}
        for name, module in self._modules.items():
            peaks[module] = max(peaks.get(module, 0), float(outputs.pop(name)))
        return peaks
