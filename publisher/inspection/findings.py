"""What will go wrong when a graph meets a target, from the graph alone."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from publisher.graph.emitter import FP16, FP32, is_fused, operator_of
from publisher.graph.expansions import features_of
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target

Level = Literal["error", "warning", "note"]
_FORMS = {
    "PackedAttention": "packed inputs",
    "CausalAttention": "a causal mask",
    "AttentionBias": "an attention bias",
    "BiasForAllHeads": "one attention bias for all heads",
}
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_SLOW = "They run on the CPU, with a copy each way."


@dataclass(frozen=True)
class Finding:
    """An error will not load or gives wrong results; a warning is slow or surprising."""

    level: Level
    problem: str
    effect: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.effect} {self.remedy}"


def _rebuild(target: Target) -> str:
    return f"Build it from its checkpoint with `target: {target.name}`."


def initializers(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (
            value.const_value for value in graph.initializers.values() if value.const_value is not None
        )


def external_data(model: ir.Model, folder: Path) -> Iterator[Finding]:
    needed: dict[str, int] = {}
    constants = (
        attribute.as_tensor()
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    )
    for tensor in (*initializers(model), *constants):
        if isinstance(tensor, ir.ExternalTensor):
            end = (tensor.offset or 0) + max(
                tensor.length or 0, math.ceil(tensor.size * tensor.dtype.itemsize)
            )
            needed[str(tensor.location)] = max(end, needed.get(str(tensor.location), 0))
    refused = "The session will not load."
    missing = []
    for location, size in needed.items():
        path = folder / location
        if Path(location).is_absolute() or ".." in Path(location).parts:
            yield Finding(
                "error",
                f"External data {location} lies outside the model's folder",
                refused,
                "Save the model again with its data beside it.",
            )
        elif not path.is_file():
            missing.append(location)
        elif (actual := path.stat().st_size) < size:
            yield Finding(
                "error",
                f"External data {location} is truncated: {actual:,} of {size:,} bytes",
                refused,
                "Download or copy it again.",
            )
    if missing:
        more = f" and {len(missing) - 3} more files" if len(missing) > 3 else ""
        yield Finding(
            "error",
            f"External data is missing: {', '.join(missing[:3])}{more}",
            refused,
            "Put it beside the model, under the same name.",
        )


def signature(model: ir.Model, target: Target) -> Iterator[Finding]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for value in inputs:
        if value.shape is not None and value.shape.rank() == 0:
            yield Finding(
                "warning",
                f"Input {value.name} is a scalar",
                'A caller that passes one for each image fails with "Attempting to broadcast".',
                "Pass an array of rank 0, or build the model again with an input of rank 1.",
            )
        if value.dtype == ir.DataType.DOUBLE:
            yield Finding(
                "warning",
                f"Input {value.name} is float64",
                "Most GPU providers have no such type, and callers that pass float32 are refused.",
                _rebuild(target),
            )
    if target.prefers_fixed_shapes and any(
        value.shape is None or value.shape.is_dynamic() for value in inputs
    ):
        yield Finding(
            "note",
            "Shapes are dynamic",
            f"{target.name} prepares the graph again for each new shape, and optimizes it less.",
            "Set `size` and `batch` in the variant if one shape will do.",
        )


def opset(model: ir.Model, target: Target) -> Iterator[Finding]:
    version = model.opset_imports.get("", 0)
    if target.newest_opset and version > target.newest_opset:
        yield Finding(
            "warning" if target.name != "cpu" else "error",
            f"Opset {version} is past {target.name}'s newest, {target.newest_opset}",
            "Operators that changed since then have no kernel there.",
            f"Export it again with an opset from {target.opsets[0]} to {target.opsets[-1]}.",
        )


def _has(target: Target, operator: str) -> bool:
    return operator in target.fused or target.other_fused is None or operator in target.other_fused


def _fused_node(node: ir.Node, target: Target) -> Iterator[Finding]:
    name, remedy = node.op_type, _rebuild(target)
    if not _has(target, name):
        if target.falls_back and _has(TARGETS["cpu"], name):
            yield Finding("warning", f"{target.name} lacks {name}", _SLOW, remedy)
        else:
            yield Finding("error", f"{target.name} lacks {name}", "The session will not load.", remedy)
        return
    for form in sorted(feature for feature in features_of(node) if not _has(target, feature)):
        effect = "The session loads, then fails or gives wrong results."
        yield Finding("error", f"{target.name} lacks {name} with {_FORMS[form]}", effect, remedy)
    yield from _kernel_limits(node, target)


def _last_size(value: ir.Value | None) -> int | None:
    return size if value is not None and value.shape and isinstance(size := value.shape[-1], int) else None


def _head_size(node: ir.Node) -> int | None:
    query = node.inputs[0] if node.inputs else None
    if query is None or query.dtype not in (FP16, None):
        return None
    # optimize_pipeline records no shapes, but packs its inputs with a Reshape to a constant.
    for packed in node.inputs[:2]:
        if packed is not None and (source := packed.producer()) and source.op_type == "Reshape":
            target = source.inputs[-1]
            if (
                target is not None
                and isinstance(shape := target.const_value, ir.serde.TensorProtoTensor)
                and shape.size == 5
            ):
                return int(shape.numpy()[-1])
    if not (size := _last_size(query)):
        return None
    return size if len(query.shape or ()) == 5 else size // (node.attributes.get_int("num_heads") or 1)


def _kernel_limits(node: ir.Node, target: Target) -> Iterator[Finding]:
    name, fails, remedy = node.op_type, "The first run will fail.", _rebuild(target)
    second = node.inputs[1] if len(node.inputs) > 1 else None
    if (width := _last_size(second)) and not target.takes_width(name, width):
        widths = ", ".join(map(str, target.widths[name]))
        yield Finding("error", f"{name} is {width} wide, and {target.name} takes {widths}", fails, remedy)
    if name.endswith("GroupNorm") and target.fp32_inside_norms and second is not None:
        channels_last = node.attributes.get_int("channels_last", 1)
        if not channels_last or second.dtype != FP32:
            problem = f"{name} on {target.name} must be channels-last with fp32 gamma and beta"
            yield Finding("error", problem, fails, remedy)
    if name == "MultiHeadAttention" and (head := _head_size(node)) in target.faulty_heads:
        effect = "The flash attention of onnxruntime 1.32 gives wrong results for it, with no error."
        yield Finding("warning", f"{name} has heads of size {head}", effect, remedy)


def _standard_node(node: ir.Node, target: Target, version: int) -> Iterator[Finding]:
    name = node.op_type
    if name in _RANDOM:
        yield Finding(
            "warning",
            f"{name} draws random numbers inside the graph",
            "A seed does not repeat a result, and conversion to fp16 breaks.",
            "Export the distribution's parameters and sample outside, as publisher's vae_encoder does.",
        )
    elif name == "GroupNormalization" and version >= 21:
        effect = "No provider has a kernel for it; onnxruntime runs its slow definition."
        yield Finding("warning", "GroupNormalization is the standard operator", effect, _rebuild(target))
    elif version >= target.missing_operators.get(name, math.inf):
        yield Finding("warning", f"{target.name} lacks {name} at opset {version}", _SLOW, _rebuild(target))
    for output in node.outputs:
        if output.dtype and output.dtype.numpy().name in target.missing_types:
            yield Finding(
                "warning", f"{target.name} lacks {output.dtype.numpy().name}", _SLOW, _rebuild(target)
            )
        if target.max_rank and output.shape and output.shape.rank() > target.max_rank:
            yield Finding(
                "warning", f"{target.name} takes ranks up to {target.max_rank}", _SLOW, _rebuild(target)
            )


def nodes(model: ir.Model, target: Target) -> Iterator[Finding]:
    """Each distinct finding once, with the number of nodes that it concerns."""
    found: Counter[Finding] = Counter()
    version = model.opset_imports.get("", 0)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if is_fused(node):
            found.update(_fused_node(node, target))
        elif node.domain in ("", "ai.onnx.ml"):
            found.update(_standard_node(node, target, version))
        elif node.op_identifier() not in model.functions:
            effect = "The session will not load without the library that defines it."
            found[
                Finding(
                    "error",
                    f"{node.domain}.{operator_of(node)} is a custom operator",
                    effect,
                    _rebuild(target),
                )
            ] += 1
    for finding, count in found.items():
        problem = f"{finding.problem} ({count} node{'s' * (count > 1)})"
        yield Finding(finding.level, problem, finding.effect, finding.remedy)
