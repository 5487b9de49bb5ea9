"""An artifact's folder, and the provider that is to run it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from publisher import events
from publisher.artifact.manifest import Manifest, Port
from publisher.families.components import STEP_ROLES, role_of
from publisher.runtime.graph_runner import GraphRunner
from publisher.runtime.graphs import Graph, OpenVinoGraph, open_onnx_graph, openvino_core
from publisher.runtime.sessions import obstacle
from publisher.targets.providers import TARGETS


@dataclass(frozen=True)
class Model:
    """`held` are the components in the folder. `reference` is pinned by digest.

    `device` is a target whose provider runs the graphs in place of the variant's own, or for OpenVINO IR
    one of OpenVINO's devices.
    """

    folder: Path
    manifest: Manifest
    held: tuple[str, ...]
    reference: str
    device: str | None = None

    @property
    def is_ir(self) -> bool:
        return self.manifest.variant.format == "openvino"

    @property
    def _target(self) -> str:
        return (self.device or self.manifest.variant.target).lower()

    def device_obstacle(self) -> str | None:
        """Why `device` cannot be used, or None."""
        if self.is_ir:
            devices = openvino_core().available_devices
            known = any(name.startswith(self._target.upper()) for name in (*devices, "AUTO"))
            return (
                None if known else f"OpenVINO has no device {self.device}. Choose from: {', '.join(devices)}."
            )
        if self._target not in TARGETS:
            return f"There is no target {self.device}. Choose from: {', '.join(TARGETS)}."
        return obstacle(TARGETS[self._target])

    def components(
        self,
        traces: Path | None = None,
        *,
        one_at_a_time: bool = False,
        free: Callable[[GraphRunner], None] = GraphRunner.close,
    ) -> dict[str, GraphRunner]:
        """Each opens its graph on first use. With `traces`, a folder, the graphs time their operators.

        `one_at_a_time` has `free` close the other graphs whenever one is opened, which suits a single call of
        a pipeline. Those that take turns at every step stay open together.
        """

        def open_graph(name: str) -> Graph:
            for other in components.values() if one_at_a_time else ():
                if not (role_of(name) in STEP_ROLES and role_of(other.name) in STEP_ROLES):
                    free(other)
            with events.step(f"Loading {name}"):
                return self.open_graph(name, traces)

        components = {
            name: GraphRunner(
                name, self.inputs_of(name), functools.partial(open_graph, name), self.manifest.variant.size
            )
            for name in self.held
        }
        return components

    def inputs_of(self, name: str) -> Sequence[Port]:
        return self.manifest.components[name].inputs

    def graph_file(self, name: str) -> Path:
        return self.folder / name / self.manifest.variant.graph_file

    def open_graph(self, name: str, traces: Path | None) -> Graph:
        if self.is_ir:
            return OpenVinoGraph(
                self.graph_file(name), device=self.device and self.device.upper(), profile=bool(traces)
            )
        profile = traces / name if traces else None
        return open_onnx_graph(self.graph_file(name), TARGETS[self._target], profile=profile)

    def with_attention_mask(self, name: str) -> GraphRunner:
        """A text encoder that also takes a row to add to its attention's scores."""
        from publisher.networks.graph_module import ATTENTION_BIAS
        from publisher.runtime import masking

        inputs = (
            *self.inputs_of(name),
            Port(name=ATTENTION_BIAS, dtype="float32", shape=(1, "length")),
        )
        opener = masking.masked_openvino_graph if self.is_ir else masking.masked_onnx_graph
        return GraphRunner(name, inputs, lambda: opener(self.graph_file(name)))
