"""An artifact's folder, and the provider that is to run it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from publisher import events
from publisher.artifact.manifest import Manifest, Port
from publisher.cache import key_of
from publisher.families.components import STEP_ROLES, role_of
from publisher.runtime.engines import CompiledGraph, Shapes, free_sizes
from publisher.runtime.graph_runner import GraphRunner
from publisher.runtime.graphs import Graph, OnnxGraph, open_onnx_graph
from publisher.runtime.openvino_graphs import OpenVinoGraph, import_openvino, openvino_core, usual_device
from publisher.runtime.sessions import (
    DEVICE_OPTION,
    import_onnxruntime,
    installed_version,
    obstacle,
    openvino_provider_devices,
)
from publisher.runtime.timesteps import ir_with_fractions, onnx_with_fractions
from publisher.targets.providers import TARGETS


@dataclass(frozen=True)
class Model:
    """`held` are the components in the folder. `reference` is pinned by digest.

    `device` is a target whose provider runs the graphs in place of the variant's own, or for an `openvino`
    variant one of OpenVINO's devices.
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
    def _names_openvino_device(self) -> bool:
        if not self.device or self.manifest.variant.target != "openvino":
            return False
        return self.is_ir or self.device.lower() not in TARGETS

    @property
    def _target(self) -> str:
        own = self.manifest.variant.target
        return self.device.lower() if self.device and not self._names_openvino_device else own

    def _openvino_devices(self) -> list[str]:
        return (
            openvino_core().available_devices
            if self.is_ir
            else openvino_provider_devices(TARGETS["openvino"])
        )

    @property
    def _openvino_device(self) -> str | None:
        """None on any other runtime. `GPU` stands for `GPU.0`, where there are several."""
        if self._target != "openvino":
            return None
        if not self._names_openvino_device:
            return usual_device(self._openvino_devices())
        asked = str(self.device).upper()
        return next((name for name in self._openvino_devices() if name.startswith(asked)), asked)

    def device_obstacle(self) -> str | None:
        """Why `device` cannot be used, or None."""
        if self._target not in TARGETS:
            return f"There is no target {self.device}. Choose from: {', '.join(TARGETS)}."
        if not self.is_ir and (why := obstacle(TARGETS[self._target])):
            return why
        if not self._names_openvino_device:
            return None
        devices = self._openvino_devices()
        if self._openvino_device in (*devices, *["AUTO"] * self.is_ir):
            return None
        return f"OpenVINO has no device {self.device}. Choose from: {', '.join(devices)}."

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

    def adds_fractions(self, name: str) -> bool:
        """Whether the graph takes whole timesteps, and is changed in memory to take any."""
        ports = self.manifest.components[name].inputs
        return not self.manifest.repacked and any(port.is_whole_timestep for port in ports)

    def inputs_of(self, name: str) -> Sequence[Port]:
        """Of the graph that `open_graph` gives."""
        changed = self.adds_fractions(name)
        return [
            port.model_copy(update={"dtype": "float32"}) if changed and port.is_whole_timestep else port
            for port in self.manifest.components[name].inputs
        ]

    def graph_file(self, name: str) -> Path:
        return self.folder / name / self.manifest.variant.graph_file

    def open_graph(self, name: str, traces: Path | None) -> Graph:
        device, target = self._openvino_device, TARGETS[self._target]
        open_for = functools.partial(self._open_ir if self.is_ir else self._open_onnx, name, traces)
        if device == "CPU" or not target.engine_options:
            return open_for({}, None)
        files = [each.sha256 for path, each in self.manifest.files.items() if path.startswith(f"{name}/")]
        runtime = import_openvino() if self.is_ir else import_onnxruntime()
        plugin = target.is_plugin and not self.is_ir and installed_version(target.package)
        return CompiledGraph(name, key_of(files, target.name, device, runtime.__version__, plugin), open_for)

    def _open_ir(self, name: str, traces: Path | None, shapes: Shapes, engines: Path | None) -> Graph:
        path = self.graph_file(name)
        return OpenVinoGraph(
            path,
            device=str(self._openvino_device),
            profile=bool(traces),
            changed=ir_with_fractions(path) if self.adds_fractions(name) else None,
            # Only an fp16 graph is known to stay within the range of fp16.
            in_fp32=self.manifest.components[name].precision != "fp16",
            shapes=shapes,
            engines=engines,
        )

    def _open_onnx(self, name: str, traces: Path | None, shapes: Shapes, engines: Path | None) -> Graph:
        path, target, profile = self.graph_file(name), TARGETS[self._target], traces and traces / name
        changed = onnx_with_fractions(path).SerializeToString() if self.adds_fractions(name) else None
        if not target.engine_options:
            return open_onnx_graph(path, target, profile=profile, changed=changed)
        options = import_onnxruntime().SessionOptions()
        for size in free_sizes(self.inputs_of(name), shapes).items() if shapes else ():
            options.add_free_dimension_override_by_name(*size)
        settings = target.options_for_engines(engines) if engines else {}
        settings |= {DEVICE_OPTION: device} if (device := self._openvino_device) else {}
        return OnnxGraph(
            path, target, profile=profile, provider_options=settings, options=options, changed=changed
        )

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
