"""Runs an export's own graph in onnxruntime, which is the reference for all that is made from it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from publisher.arrays import Arrays
from publisher.checks.runs import lean_options
from publisher.errors import CheckError
from publisher.families.components import role_of
from publisher.graph.emitter import dtype_of
from publisher.runtime.sessions import ProviderError, is_available, open_session
from publisher.sources.formats.onnx_export.foreign_graph import LARGEST_EMBEDDED
from publisher.sources.formats.onnx_pipeline import ExportedGraph
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target


class UnrunnableSize(CheckError):
    """The original fails on these inputs, as where it has frozen a size that its signature calls dynamic."""


def _tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors_of(attribute.g)


def _point_at_data(proto: onnx.ModelProto, graph: ExportedGraph) -> Path:
    """Name the real data files from a folder that holds them all, since onnxruntime follows no link out."""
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


def distribution_of(encoder: ir.Graph) -> ir.Value | None:
    """A VAE encoder's mean and log-variance. Older exports keep them inside, after the last convolution."""
    named = (value for value in encoder.outputs if value.name == "latent_parameters")
    convolved = (node.outputs[0] for node in reversed(encoder) if node.op_type == "Conv")
    return next(named, None) or next(convolved, None)


def _last_product(graph: ir.Graph) -> list[ir.Value]:
    return [node.outputs[0] for node in graph if node.op_type in ("MatMul", "Gemm")][-1:]


class OriginalGraph:
    """The graph as it was saved, with more outputs where its own say too little.

    A safety checker's flags rarely move, so it also gives the values behind them that `witnesses` chooses.
    """

    def __init__(
        self,
        component: str,
        graph: ExportedGraph,
        target: Target,
        witnesses: Callable[[ir.Graph], list[ir.Value]] = _last_product,
    ) -> None:
        proto = onnx.load(graph.model, "protobuf", load_external_data=False)
        root = _point_at_data(proto, graph)
        view, role = ir.serde.deserialize_graph(proto.graph), role_of(component)
        self._inputs = {value.name or "": value for value in view.inputs if not value.is_initializer()}
        self._distribution = distribution_of(view) if role == "encoder" else None
        for value in witnesses(view) if role == "safety_checker" else [self._distribution]:
            if value is not None and not value.is_graph_output():
                proto.graph.output.add(name=value.name)
        options = lean_options(optimized=False)
        options.log_severity_level = 4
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
        """Run the graph: an image at a time, if the graph takes one image or one timestep."""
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
            raise UnrunnableSize(str(error)) from error
        outputs = dict(zip((output.name for output in self._session.get_outputs()), results, strict=True))
        if self._distribution is None:
            return outputs
        parameters = outputs[self._distribution.name]
        return {"latent_sample": np.split(parameters, 2, axis=1)[0], "latent_parameters": parameters}
