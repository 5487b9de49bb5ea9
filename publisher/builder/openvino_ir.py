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
from publisher.builder.openvino_blocks import allows_rounded_activations, block_products, spell_out_blocks
from publisher.builder.openvino_precision import mark_precisions, widen_operators
from publisher.errors import BuildError
from publisher.runtime.openvino_graphs import import_openvino, openvino_core

IR_STEM = "openvino_model"
# Smaller constants may be sizes, which OpenVINO needs to read.
_LEAST_POSTPONED_BYTES = 2**14


def _entry_of(path: Path) -> FileEntry:
    hasher = FileHasher()
    for chunk in chunks_of(path):
        hasher.update(chunk)
    return hasher.entry()


def _read_weight(folder: Path, tensor: onnx.TensorProto, element: Any) -> Any:
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    weight = import_openvino().Tensor(element, list(tensor.dims))
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset or 0)
        file.readinto(weight.data.reshape(-1).view(np.uint8))
    return weight


def _postpone_weights(model: Any, graph: onnx.GraphProto, folder: Path) -> list[Any]:
    """Replace each large weight by a node that reads it while it is saved. The caller must keep the nodes.

    OpenVINO's own mapping of the weights would stay resident until all of them were written.
    """
    from openvino.utils.postponed_constant import make_postponed_constant

    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.external_data}
    postponed = []
    for node in model.get_ops():
        tensor = weights.get(node.get_friendly_name()) if node.get_type_name() == "Constant" else None
        if tensor and node.get_byte_size() >= _LEAST_POSTPONED_BYTES:
            read = partial(_read_weight, folder, tensor, node.get_element_type())
            postponed.append(make_postponed_constant(node.get_element_type(), node.shape, read, tensor.name))
            node.output(0).replace(postponed[-1].output(0))
    return postponed


def _name_by_position(model: Any) -> None:
    """OpenVINO numbers the nodes that it adds by all that this process has made so far."""
    for position, node in enumerate(model.get_ordered_ops()):
        if node.get_friendly_name() == node.get_name():
            node.set_friendly_name(f"{node.get_type_name()}_{position}")


def _read_graph(path: Path) -> tuple[Any, list[Any], set[str]]:
    """The ONNX graph as an OpenVINO model, its postponed weights, and the nodes that must stay in fp32."""
    proto = onnx.load(path, "protobuf", load_external_data=False)
    products = block_products(proto.graph)
    is_exact = bool(products) and not allows_rounded_activations(products)
    if products:
        spell_out_blocks(proto.graph)
        # Beside the weights, which OpenVINO maps only for a graph that comes from a file.
        path = path.with_suffix(".spelt-out.onnx")
        path.write_bytes(proto.SerializeToString())
    model = openvino_core().read_model(path)
    if products:
        path.unlink()
    if is_exact:
        # Left alone, OpenVINO rounds the activations of products with compressed weights to 8 bits.
        model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    kept = widen_operators(model)
    _name_by_position(model)
    return (
        model,
        _postpone_weights(model, proto.graph, path.parent),
        {node.get_friendly_name() for node in kept},
    )


def convert(graph: Path, xml: Path, label: str) -> dict[str, FileEntry]:
    """Write the ONNX graph's IR to `xml`, and its weights beside that."""
    openvino = import_openvino()
    require_space(xml.parent, sum(path.stat().st_size for path in (graph, *graph.parent.glob("*.pb"))))
    with events.step(label):
        try:
            model, postponed, kept = _read_graph(graph)
            # An fp16 graph's weights are compressed already, and what it keeps in fp32 must stay so.
            openvino.save_model(model, xml, compress_to_fp16=False)
            del model, postponed
        except RuntimeError as error:
            raise BuildError(f"OpenVINO cannot convert the graph: {error}") from error
        mark_precisions(xml, kept)
        return {path.name: _entry_of(path) for path in (xml, xml.with_suffix(".bin"))}
