"""OpenVINO IR, converted from the ONNX graph so that it has the same safeguards."""

from pathlib import Path

from publisher import events
from publisher.artifact.checksums import FileHasher
from publisher.artifact.disk import chunks_of, require_space
from publisher.artifact.manifest import FileEntry
from publisher.errors import BuildError
from publisher.runtime.graphs import import_openvino
from publisher.template import MODEL_FILE

IR_FILE = "openvino_model.xml"
IR_FILES = (IR_FILE, "openvino_model.bin")


def _entry_of(path: Path) -> FileEntry:
    hasher = FileHasher()
    for chunk in chunks_of(path):
        hasher.update(chunk)
    return hasher.entry()


def convert(folder: Path, label: str) -> dict[str, FileEntry]:
    """Write the IR beside the ONNX graph."""
    openvino = import_openvino()
    require_space(folder, sum(path.stat().st_size for path in folder.iterdir()))
    with events.step(label):
        try:
            model = openvino.Core().read_model(folder / MODEL_FILE)
            for position, node in enumerate(model.get_ordered_ops()):
                # OpenVINO numbers the nodes that it adds by all that this process has made so far.
                if node.get_friendly_name() == node.get_name():
                    node.set_friendly_name(f"{node.get_type_name()}_{position}")
            # An fp16 graph's weights are compressed already, and what it keeps in fp32 must stay so.
            openvino.save_model(model, folder / IR_FILE, compress_to_fp16=False)
        except RuntimeError as error:
            raise BuildError(f"OpenVINO cannot convert the graph: {error}") from error
        return {name: _entry_of(folder / name) for name in IR_FILES}
