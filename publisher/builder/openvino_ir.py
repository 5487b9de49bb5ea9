"""OpenVINO IR, converted from the ONNX graph so that it has the same safeguards."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from publisher import events
from publisher.artifact.checksums import FileHasher
from publisher.artifact.disk import chunks_of, require_space
from publisher.artifact.manifest import FileEntry
from publisher.errors import BuildError
from publisher.runtime.graphs import import_openvino

IR_STEM = "openvino_model"
# Smaller constants may be sizes, which OpenVINO needs to read.
_LEAST_POSTPONED_BYTES = 2**14


def _entry_of(path: Path) -> FileEntry:
    hasher = FileHasher()
    for chunk in chunks_of(path):
        hasher.update(chunk)
    return hasher.entry()


def _read_weight(folder: Path, tensor: onnx.TensorProto) -> Any:
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    mapped = np.memmap(folder / place.location, dtype, "c", place.offset or 0, tuple(tensor.dims))
    # A copy: OpenVINO crashes on a tensor that shares an array which nothing else holds.
    return import_openvino().Tensor(mapped)


def _postpone_weights(model: Any, source: Path) -> list[Any]:
    """Replace each large weight by a node that reads it while it is saved. The caller must keep the nodes.

    OpenVINO's own mapping of the weights would stay resident until all of them were written.
    """
    from openvino.utils.postponed_constant import make_postponed_constant

    graph = onnx.load(source, "protobuf", load_external_data=False).graph
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.external_data}
    postponed = []
    for node in model.get_ops():
        tensor = weights.get(node.get_friendly_name()) if node.get_type_name() == "Constant" else None
        if tensor and node.get_byte_size() >= _LEAST_POSTPONED_BYTES:
            read = partial(_read_weight, source.parent, tensor)
            postponed.append(make_postponed_constant(node.get_element_type(), node.shape, read, tensor.name))
            node.output(0).replace(postponed[-1].output(0))
    return postponed


def convert(graph: Path, xml: Path, label: str) -> dict[str, FileEntry]:
    """Write the ONNX graph's IR to `xml`, and its weights beside that."""
    openvino = import_openvino()
    require_space(xml.parent, sum(path.stat().st_size for path in (graph, *graph.parent.glob("*.pb"))))
    with events.step(label):
        try:
            model = openvino.Core().read_model(graph)
            for position, node in enumerate(model.get_ordered_ops()):
                # OpenVINO numbers the nodes that it adds by all that this process has made so far.
                if node.get_friendly_name() == node.get_name():
                    node.set_friendly_name(f"{node.get_type_name()}_{position}")
            postponed = _postpone_weights(model, graph)
            # An fp16 graph's weights are compressed already, and what it keeps in fp32 must stay so.
            openvino.save_model(model, xml, compress_to_fp16=False)
            del model, postponed
        except RuntimeError as error:
            raise BuildError(f"OpenVINO cannot convert the graph: {error}") from error
        return {path.name: _entry_of(path) for path in (xml, xml.with_suffix(".bin"))}
