"""What an exported pipeline's own graphs give for each probe, as onnxruntime itself reads them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from publisher import events
from publisher.arrays import Arrays
from publisher.builder.repacking.foreign_graph import LARGEST_EMBEDDED
from publisher.builder.repacking.ports import distribution_of, last_result
from publisher.checks.cases import Case
from publisher.checks.references import References
from publisher.errors import CheckError
from publisher.graph.emitter import dtype_of
from publisher.networks.probes import Probe, noise
from publisher.recipe.spec import CheckLevel
from publisher.runtime.sessions import ProviderError, import_onnxruntime, is_available, open_session
from publisher.sources.formats.onnx_pipeline import ExportedGraph, OnnxCheckpoint
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target
from publisher.template import GraphSpec, Template


class _Unrunnable(CheckError):
    """The original has frozen a size or a batch that its signature calls dynamic."""


def _tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors_of(attribute.g)


def _point_at_data(proto: onnx.ModelProto, graph: ExportedGraph) -> Path:
    """onnxruntime follows no link out of a folder, so name the real files from the folder that holds all."""
    real = {location: path.resolve() for location, path in graph.data.items()}
    root = Path(os.path.commonpath([path.parent for path in real.values()] or [graph.model.parent]))
    for tensor in filter(uses_external_data, _tensors_of(proto.graph)):
        info = ExternalDataInfo(tensor)
        file, size = real[info.location], ir.serde.deserialize_tensor(tensor).nbytes
        if size > LARGEST_EMBEDDED:
            for entry in tensor.external_data:
                entry.value = file.relative_to(root).as_posix() if entry.key == "location" else entry.value
        else:
            tensor.raw_data = np.fromfile(file, np.uint8, size, offset=info.offset or 0).tobytes()
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    return root


class OriginalGraph:
    """The graph as it was saved, with one more output where its own say too little."""

    def __init__(self, component: str, graph: ExportedGraph, target: Target) -> None:
        proto = onnx.load(graph.model, "protobuf", load_external_data=False)
        root = _point_at_data(proto, graph)
        view = ir.serde.deserialize_graph(proto.graph)
        self._inputs = {value.name or "": value for value in view.inputs if not value.is_initializer()}
        self._distribution = distribution_of(view) if component == "vae_encoder" else None
        # The safety checker's flags rarely move; the similarities behind them do.
        witness = last_result(view, "MatMul", "Gemm") if component == "safety_checker" else self._distribution
        if witness is not None and not witness.is_graph_output():
            proto.graph.output.add(name=witness.name)
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(root))
        fused = any(node.domain for node in proto.graph.node)
        try:
            runner = target if fused and is_available(target) else TARGETS["cpu"]
            self._session = open_session(proto.SerializeToString(), runner, options)
        except ProviderError as error:
            raise CheckError(
                f"{graph.label} cannot be run here, so nothing can be checked against it: {error}\n"
                "Build on a machine with its provider, or with `--check none`."
            ) from error

    def __call__(self, inputs: Arrays) -> Arrays:
        """An image at a time, if the graph takes one image or one timestep."""
        shapes = {name: tuple(value.shape or ()) for name, value in self._inputs.items()}
        batch = max(map(len, inputs.values()))
        if all(shapes.values()) and not all(shape[0] == 1 for shape in shapes.values()):
            return self._run(inputs)
        rows = [
            self._run(
                {
                    name: array.take([row] if shapes[name] else row, 0, mode="clip")
                    for name, array in inputs.items()
                }
            )
            for row in range(batch)
        ]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _run(self, inputs: Arrays) -> Arrays:
        feed = {
            name: np.asarray(inputs[name], dtype_of(value).numpy()) for name, value in self._inputs.items()
        }
        try:
            results = self._session.run(None, feed)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise _Unrunnable(str(error)) from error
        outputs = dict(zip((output.name for output in self._session.get_outputs()), results, strict=True))
        if self._distribution is None:
            return outputs
        parameters = outputs[self._distribution.name]
        return {"latent_sample": np.split(parameters, 2, axis=1)[0], "latent_parameters": parameters}


class OriginalReferences(References):
    """Sizes at which the original itself fails are left out; the manifest lists those that ran."""

    def __init__(
        self, export: OnnxCheckpoint, spec: GraphSpec, template: Template, level: CheckLevel
    ) -> None:
        super().__init__(export, spec, template, level)
        self._graphs = export.graphs
        self._original: tuple[str, OriginalGraph] | None = None
        self._known: dict[tuple[str, Probe], Case] = {}
        self._cases: list[Case] = []

    def cases(self) -> list[Case]:
        if self._cases:
            return self._cases
        failure, first = None, self.probes[0]
        # Old exporters froze the batch, the prompt's length, or the branch for multiples of 64 pixels.
        plain = replace(first, batch=1, height=first.height and 16, width=first.width and 16)
        for probe in (*self.probes, plain):
            if probe is plain and len(self._cases) == len(self.probes):
                break
            try:
                self._cases.append(self.case(self.spec.component, probe))
            except _Unrunnable as error:
                failure = error
        self._original = None
        if not self._cases:
            raise CheckError(f"{self._graphs[self.spec.component].label} does not run as it is: {failure}")
        return self._cases

    def first_case(self) -> Case:
        return self.cases()[0]

    def case(self, component: str, probe: Probe) -> Case:
        if (component, probe) not in self._known:
            inputs = self.inputs(component, probe)
            if component == "unet" and isinstance(
                steps := next(port for port in self.template.inputs if port.name == "timestep").shape[0], int
            ):
                inputs["timestep"] = np.resize(inputs["timestep"], steps)
            with events.step(f"Running the original {component} ({probe})"):
                self._known[component, probe] = Case(str(probe), inputs, self._opened(component)(inputs))
        return self._known[component, probe]

    def _opened(self, component: str) -> OriginalGraph:
        """One graph's weights are in memory at a time."""
        if self._original is None or self._original[0] != component:
            self._original = None
            self._original = (
                component,
                OriginalGraph(component, self._graphs[component], TARGETS[self.spec.target]),
            )
        return self._original[1]

    def latents(self, probe: Probe) -> NDArray[Any]:
        """Noise, about as large as real latents, where no encoder can supply them."""
        if "vae_encoder" in self._graphs:
            with suppress(_Unrunnable):
                return super().latents(probe)
        vae = self.settings("vae_decoder")
        return noise(probe.batch, vae.latent_channels, probe.height, probe.width) / np.float32(
            vae.scaling_factor
        )
