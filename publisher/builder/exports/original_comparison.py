"""Holds a network whose weights were read back, in torch, against the graph that they were read from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from publisher import events, memos
from publisher.arrays import Array, Arrays
from publisher.artifact.onnx_outline import read_outline
from publisher.build_key import tool_versions
from publisher.builder.exports.original_graph import OriginalGraph
from publisher.cache import Staleness, key_of
from publisher.checkpoint import Checkpoint, Geometry
from publisher.checks.gate import relative_error
from publisher.checks.runs import runtime_identity
from publisher.code_hashes import all_build_code
from publisher.errors import CheckError
from publisher.families.components import network_of, role_of
from publisher.families.slots import Role
from publisher.graph.emitter import FP16, dtype_of
from publisher.networks.kinds import kind_of, settings_of
from publisher.networks.probes import Probe, noise_latents
from publisher.precisions import PRECISIONS
from publisher.sources.formats.onnx_export.foreign_graph import reporting_invalid
from publisher.sources.formats.onnx_pipeline import ExportedGraph, UnrecognisedExport
from publisher.targets.providers import TARGETS
from publisher.template import Frozen

# In latents. Many exported UNets take only multiples of 64 pixels. The sides differ to tell them apart.
_HEIGHT, _WIDTH = 16, 8


class Agreement(Frozen):
    """The largest relative error among a graph's results, or the `obstacle` to reading it back."""

    error: float = 0
    obstacle: str = ""


@dataclass(frozen=True)
class _LoneFeeder:
    """A `Feeder` that has no other networks, so that each comparison runs only its own on noise."""

    checkpoint: Checkpoint
    component: str
    is_edm: bool = False

    @property
    def geometry(self) -> Geometry:
        return self.checkpoint.geometry

    def settings(self, component: str) -> Any:
        network = self.checkpoint.networks[network_of(component)]
        return settings_of(network.class_name, network.config)

    def components(self, role: Role) -> list[str]:
        return []

    def outputs(self, component: str, probe: Probe) -> Arrays:
        raise AssertionError("it has no components")

    def latents(self, probe: Probe) -> Array:
        return noise_latents(self.settings(self.component), probe)

    def tokenize(self, component: str, probe: Probe) -> Arrays:
        from publisher.checks.source_pipeline import source_tokens

        return source_tokens(self.checkpoint, component, probe)


def _fixed_sizes(value: ir.Value) -> dict[int, int]:
    return {axis: size for axis, size in enumerate(value.shape or ()) if isinstance(size, int) and size > 0}


def _inputs(checkpoint: Checkpoint, component: str, role: Role, ports: Mapping[str, ir.Value]) -> Arrays:
    """Inputs that the graph holds exactly: of the sizes that it has fixed, and otherwise small."""
    geometry, network = checkpoint.geometry, checkpoint.networks[network_of(component)]
    maker, fixed = kind_of(network.class_name).check_inputs[role], _fixed_sizes(next(iter(ports.values())))
    scale = geometry.pixels_per_latent if maker.takes == "pixels" else 1
    sides = (
        (fixed[2] // scale, fixed[3] // scale)
        if maker.takes and {2, 3} <= fixed.keys()
        else (_HEIGHT, _WIDTH)
    )
    probe = Probe(fixed.get(0, 1), *sides, tokens=geometry.prompt_length)
    inputs = maker.make(_LoneFeeder(checkpoint, component), component, probe)
    if inputs.keys() != ports.keys():
        raise UnrecognisedExport(
            f"{component} takes {', '.join(ports)[:200]}, and its network takes {', '.join(inputs)}"
        )
    return {
        name: array[: _fixed_sizes(ports[name]).get(0)]
        .astype(dtype_of(ports[name]).numpy())
        .astype(array.dtype)
        for name, array in inputs.items()
    }


def _last_steps(graph: ir.Graph) -> list[ir.Value]:
    """Of a safety checker: its last products and differences, which are its embedding and its margins."""
    products = [node.outputs[0] for node in graph if node.op_type in ("MatMul", "Gemm")]
    differences = [node.outputs[0] for node in graph if node.op_type == "Sub"]
    return products[-4:] + differences[-4:]


def _error(actual: Array | None, expected: Array) -> float:
    if actual is None or actual.shape != expected.shape or not expected.ndim:
        return np.inf
    return float(np.nan_to_num(relative_error(actual, expected), nan=np.inf, posinf=np.inf))


def _compare(checkpoint: Checkpoint, component: str, graph: ExportedGraph) -> Agreement:
    from publisher.checks.torch_runs import run_in_torch

    network, role = checkpoint.networks[network_of(component)], role_of(component)
    assert role is not None
    with reporting_invalid(graph.label):
        view = ir.serde.deserialize_graph(read_outline(graph.model).graph)
    ports = {value.name or "": value for value in view.inputs if not value.is_initializer()}
    if not ports or any(value.dtype is None or value.shape is None for value in ports.values()):
        raise UnrecognisedExport(f"{component} does not declare its inputs")
    inputs = _inputs(checkpoint, component, role, ports)
    try:
        original = OriginalGraph(component, graph, TARGETS["cpu"], _last_steps)(inputs)
    except CheckError as error:
        raise UnrecognisedExport(f"{component} does not run in onnxruntime on this CPU") from error
    try:
        results = run_in_torch(network, role, inputs)
    except (RuntimeError, ValueError, LookupError) as error:
        raise UnrecognisedExport(f"the network in the config of {component} does not run") from error

    # Values inside the graph have no names to go by, so each of torch's is held against the nearest.
    inner = kind_of(network.class_name).torch_network.calls[role].inner
    errors = {name: min(_error(results[name], each) for each in original.values()) for name in inner}
    for name in [value.name or "" for value in view.outputs] if inner else original:
        if name not in results:
            return Agreement(obstacle=f"{component} gives {name[:100]}, and its network does not")
        errors[name] = _error(results[name], original[name])
    is_half = any(value.dtype == FP16 for value in view.initializers.values())
    precision, worst = PRECISIONS["fp16" if is_half else "fp32"], max(errors, key=errors.__getitem__)
    if errors[worst] <= precision.tolerance:
        return Agreement(error=errors[worst])
    return Agreement(
        obstacle=f"{component} does not compute what its config describes: {worst} differs by "
        f"{errors[worst]:.1e}, where {precision.name} allows {precision.tolerance:.0e}"
    )


def error_against_original(
    checkpoint: Checkpoint, component: str, graph: ExportedGraph, is_stale: Staleness
) -> float:
    """How far the component's network is from its graph. Raises UnrecognisedExport if that is too far.

    A graph that fails to run is tried again by the next build, since memory may have been short.
    """

    def compare() -> Agreement:
        with events.step(f"Comparing {component} with the export's graph"):
            return _compare(checkpoint, component, graph)

    network = checkpoint.networks[network_of(component)]
    subject = (component, graph.fingerprint, network.config, repr(checkpoint.geometry))
    tools = (tool_versions(), runtime_identity(TARGETS["cpu"], native=True), all_build_code())
    agreement = memos.memoized(
        "references", key_of("read back", subject, tools), Agreement, compare, is_stale
    )
    if agreement.obstacle:
        raise UnrecognisedExport(agreement.obstacle)
    return agreement.error
