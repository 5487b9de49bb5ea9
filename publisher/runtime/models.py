"""An artifact's folder, and the provider that is to run it."""

import functools
from dataclasses import dataclass
from pathlib import Path

from publisher import events
from publisher.artifact.manifest import Manifest
from publisher.runtime.components import Component
from publisher.runtime.graphs import Graph, OpenVinoGraph, import_openvino, open_onnx_graph
from publisher.runtime.sessions import obstacle
from publisher.targets import TARGETS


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
            devices = import_openvino().Core().available_devices
            known = any(name.startswith(self._target.upper()) for name in (*devices, "AUTO"))
            return (
                None if known else f"OpenVINO has no device {self.device}. Choose from: {', '.join(devices)}."
            )
        if self._target not in TARGETS:
            return f"There is no target {self.device}. Choose from: {', '.join(TARGETS)}."
        return obstacle(TARGETS[self._target])

    def components(self, traces: Path | None = None) -> dict[str, Component]:
        """Each opens its graph on first use. With `traces`, a folder, the graphs time their operators."""
        return {
            name: Component(
                name,
                self.manifest.components[name].inputs,
                functools.partial(self._open, name, traces),
                self.manifest.variant.size,
            )
            for name in self.held
        }

    def _open(self, name: str, traces: Path | None) -> Graph:
        with events.step(f"Loading {name}"):
            model = self.folder / name / self.manifest.variant.graph_file
            if self.is_ir:
                return OpenVinoGraph(model, device=self.device and self.device.upper(), profile=bool(traces))
            profile = traces / name if traces else None
            return open_onnx_graph(model, TARGETS[self._target], profile=profile)
