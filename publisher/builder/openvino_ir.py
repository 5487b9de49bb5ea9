"""OpenVINO IR, converted from the ONNX graph so that it has the same safeguards."""

from pathlib import Path

from publisher import events
from publisher.artifact.checksums import FileHasher
from publisher.artifact.disk import chunks_of, require_space
from publisher.artifact.manifest import FileEntry
from publisher.errors import BuildError
from publisher.runtime.graphs import import_openvino

IR_STEM = "openvino_model"


def _entry_of(path: Path) -> FileEntry:
    hasher = FileHasher()
    for chunk in chunks_of(path):
        hasher.update(chunk)
    return hasher.entry()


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
            # An fp16 graph's weights are compressed already, and what it keeps in fp32 must stay so.
            openvino.save_model(model, xml, compress_to_fp16=False)
        except RuntimeError as error:
            raise BuildError(f"OpenVINO cannot convert the graph: {error}") from error
        return {path.name: _entry_of(path) for path in (xml, xml.with_suffix(".bin"))}
