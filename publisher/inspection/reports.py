"""The static check of any ONNX file: what it is, and what will happen to it on a target."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from publisher.artifact.documents import MANIFEST
from publisher.artifact.manifest import Port
from publisher.artifact.onnx_outline import read_outline
from publisher.artifact.reading import read_manifest
from publisher.errors import SourceError
from publisher.graph.emitter import MICROSOFT, port_of
from publisher.inspection import findings
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target


@dataclass(frozen=True)
class Inspection:
    """`weights` gives the bytes of the initializers by type."""

    path: Path
    target: str
    opset: int | None
    ir_version: int
    nodes: int
    weights: dict[str, int]
    inputs: list[Port]
    outputs: list[Port]
    fused: dict[str, int]
    findings: list[findings.Finding]


def inspect_model(path: Path, target: Target) -> Inspection:
    try:
        model = ir.serde.deserialize_model(read_outline(path))
    except ir.serde.SerdeError as error:
        raise SourceError(f"{path} is not a valid ONNX model: {error.__cause__ or error}") from error
    weights: Counter[str] = Counter()
    for tensor in findings.initializers(model):
        if tensor.dtype != ir.DataType.STRING:
            weights[tensor.dtype.numpy().name] += int(tensor.size * tensor.dtype.itemsize)
    nodes = list(model.graph.all_nodes())
    found = [
        *findings.external_data(model, path.parent),
        *findings.opset(model, target),
        *findings.nodes(model, target),
        *findings.signature(model, target),
    ]
    return Inspection(
        path=path,
        target=target.name,
        opset=model.opset_imports.get(""),
        ir_version=model.ir_version,
        nodes=len(nodes),
        weights=dict(weights.most_common()),
        inputs=[port_of(value) for value in model.graph.inputs if not value.is_initializer()],
        outputs=[port_of(value) for value in model.graph.outputs],
        fused=dict(sorted(Counter(node.op_type for node in nodes if node.domain == MICROSOFT).items())),
        findings=sorted(found, key=lambda finding: ("error", "warning", "note").index(finding.level)),
    )


def _own_target(model: Path) -> str:
    artifact = model.resolve().parent.parent
    return read_manifest(artifact).variant.target if (artifact / MANIFEST).is_file() else "cpu"


def inspect_path(path: Path, target: str | None = None) -> list[Inspection]:
    """A file, or every ONNX file in a folder. The default target is an artifact's own, and else the CPU."""
    models = sorted(found for found in path.rglob("*.onnx") if found.is_file()) if path.is_dir() else [path]
    if not models:
        raise SourceError(f"{path} holds no .onnx file.")
    return [inspect_model(model, TARGETS[target or _own_target(model)]) for model in models]
