"""Builds a variant from an export's own graphs, which are its templates and its checks' reference."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from publisher import events
from publisher.artifact.onnx_outline import read_outline
from publisher.builder.exports.original_graph import OriginalGraph
from publisher.builder.repacking import ports
from publisher.builder.repacking.halving import HalvingPass
from publisher.builder.repacking.original_references import OriginalReferences
from publisher.builder.repacking.tidying import ModuleNamingPass, TraceRemovalPass, TypeInferencePass
from publisher.builder.variant_build import VariantBuild
from publisher.checkpoint import StoredTensor
from publisher.checks.references import References
from publisher.errors import BuildError, SourceError
from publisher.families.components import role_of
from publisher.graph.emitter import FP16, FP32, scope_of
from publisher.graph.templating import make_template
from publisher.networks.kinds import settings_of
from publisher.recipe.spec import CheckLevel, Variant
from publisher.runtime.graphs import Graph
from publisher.sources.formats.onnx_export.foreign_graph import (
    ForeignGraph,
    read_foreign_graph,
    reporting_invalid,
)
from publisher.sources.formats.onnx_pipeline import OnnxCheckpoint
from publisher.targets.providers import TARGETS
from publisher.template import GraphSpec, Template, Weight, names_module

if TYPE_CHECKING:
    from publisher.runtime.models import Model

_OLDEST_OPSET = 13
_VAE_ROLES = ("encoder", "decoder")
_REPACKED = (
    "Repacked from an existing ONNX graph, which is the reference of its checks. It keeps that graph's "
    "limits; many exported UNets take only multiples of 64 pixels."
)


def _is_half(graph: onnx.GraphProto) -> bool:
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)


def fitted_variant(export: OnnxCheckpoint, variant: Variant, check: CheckLevel) -> Variant:
    """The variant as it will really be: an export keeps its opset and its shapes."""
    if variant.weights:
        raise BuildError(
            f"A repacked graph keeps its weights in floats, so `weights` does not apply. {export.advice}"
        )
    if variant.int64_inputs:
        raise BuildError(
            f"A repacked graph keeps its timestep's type, so `int64_inputs` does not apply. {export.advice}"
        )
    target, precisions, size, opsets = TARGETS[variant.target], dict(variant.precisions), None, set()
    for component, graph in export.graphs.items():
        model = read_outline(graph.model)
        opset = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
        asked = variant.opset != target.default_opset and variant.opset != opset
        if asked or not _OLDEST_OPSET <= opset <= target.opsets[-1]:
            wanted = variant.opset if asked else f"{_OLDEST_OPSET} to {target.opsets[-1]}"
            raise BuildError(
                f"{graph.label} has opset {opset}, and this variant needs {wanted}. {export.advice}"
            )
        opsets.add(opset)
        precision, is_half = precisions.get(component, variant.precision), _is_half(model.graph)
        if precision not in ("fp32", "fp16") or (precision == "fp32" and is_half):
            stored = "fp16" if is_half else "fp32"
            raise BuildError(
                f"{graph.label} is {stored} and cannot become {precision}. Ask for fp16. {export.advice}"
            )
        if check == "none" and precision == "fp16" and role_of(component) in _VAE_ROLES and not is_half:
            events.notice(f"{component} stays in fp32, because only a check can show that it fits fp16.")
            precisions[component] = "fp32"
        for value in model.graph.input:
            sides = [side.dim_value for side in value.type.tensor_type.shape.dim[2:]]
            if value.name in ("sample", "latent_sample") and len(sides) == 2 and all(sides):
                scale = 1 if role_of(component) == "encoder" else export.geometry.pixels_per_latent
                size = (sides[1] * scale, sides[0] * scale)
    if variant.batch or variant.size not in (None, size):
        raise BuildError(
            f"A repacked graph keeps its shapes, so `size` and `batch` do not apply. {export.advice}"
        )
    return variant.model_copy(update={"opset": max(opsets), "size": size, "precisions": precisions})


@dataclass(frozen=True)
class RepackingBuild(VariantBuild):
    """Builds from an `OnnxCheckpoint`, with its graphs in place of traced ones and of torch."""

    _made: dict[str, tuple[Template, Mapping[str, StoredTensor]]] = field(default_factory=dict)
    can_resize: ClassVar[bool] = False

    @property
    def _export(self) -> OnnxCheckpoint:
        assert isinstance(self.checkpoint, OnnxCheckpoint)
        return self.checkpoint

    def plan(self, spec: GraphSpec) -> tuple[Template, Mapping[str, StoredTensor]]:
        key = spec.model_dump_json()
        if key not in self._made:
            with (
                events.step(f"Reading {spec.component}"),
                reporting_invalid(self._export.graphs[spec.component].label),
            ):
                self._made[key] = _plan(self._export, spec)
        return self._made[key]

    def references(self, spec: GraphSpec) -> References:
        return OriginalReferences(self._export, spec, self.plan(spec)[0], self.check)

    def source_networks(self, model: "Model") -> dict[str, Any]:
        from publisher.checks.built_model import unrounded_ports
        from publisher.runtime.graph_runner import GraphRunner
        from publisher.runtime.pipelines import graph_modules

        target, originals = TARGETS[model.manifest.variant.target], dict[str, GraphRunner]()

        def opened(name: str) -> Graph:
            for other in originals.values():
                other.close()
            original = OriginalGraph(name, self._export.graphs[name], target)
            return lambda inputs: original(dict(inputs))

        for name in (name for name in self._export.graphs if role_of(name) != "safety_checker"):
            originals[name] = GraphRunner(name, unrounded_ports(model.inputs_of(name)), partial(opened, name))
        return graph_modules(model, originals)

    def source_is_rounded(self, spec: GraphSpec) -> bool:
        return _is_half(read_outline(self._export.graphs[spec.component].model).graph)


def _plan(export: OnnxCheckpoint, spec: GraphSpec) -> tuple[Template, Mapping[str, StoredTensor]]:
    source = export.graphs[spec.component]
    foreign = read_foreign_graph(source)
    model, graph, safeguards = foreign.model, foreign.model.graph, [_REPACKED]
    for tidy in (TraceRemovalPass, ModuleNamingPass, TypeInferencePass):
        tidy()(model)
    inputs = ports.checked_inputs(graph, spec, source.label)
    config = _config(graph, spec)
    _fix_widths(inputs, _widths(export, spec, config), source.label)
    if spec.role == "encoder":
        ports.output_mean(graph, config.get("latent_channels", 4), source.label)
    if "timestep" in inputs and not len(inputs["timestep"].shape or ()):
        ports.lift_timestep(graph, inputs["timestep"])
    if "input_ids" in inputs and inputs["input_ids"].dtype != ir.DataType.INT32:
        ports.retype_input(graph, inputs["input_ids"], ir.DataType.INT32)
    RemoveUnusedNodesPass()(model)
    if spec.precision == "fp16" and not any(value.dtype == FP16 for value in graph.initializers.values()):
        safeguards += _convert_to_fp16(export, foreign, spec)
    ports.set_float_ports(graph, FP16 if spec.io_precision == "fp16" else FP32)
    for finish in (RemoveUnusedNodesPass, RemoveUnusedOpsetsPass, NameFixPass):
        finish()(model)

    tensors = {name: tensor for name, tensor in foreign.tensors.items() if name in graph.initializers}
    weights = {name: Weight.stored(name, tensor.shape) for name, tensor in tensors.items()}
    template = make_template(
        model, TARGETS[spec.target], weights=weights, parameters=tensors, config=config, safeguards=safeguards
    )
    return template, tensors


def _config(graph: ir.Graph, spec: GraphSpec) -> dict[str, Any]:
    """The config that the artifact carries, with what a consumer must find in it."""
    if spec.role in _VAE_ROLES:
        return {
            "scaling_factor": settings_of(spec.class_name, spec.config).scaling_factor,
            "force_upcast": False,
        } | spec.config
    if spec.role != "denoiser":
        return spec.config
    # A borrowed config does not know whether the UNet inpaints; its first convolution does.
    kernels = (node.inputs[1] for node in graph if node.op_type == "Conv")
    shape = next((kernel.shape for kernel in kernels if kernel is not None), None)
    return {"in_channels": 4} | spec.config | ({"in_channels": shape[1]} if shape else {})


def _widths(export: OnnxCheckpoint, spec: GraphSpec, config: dict[str, Any]) -> dict[str, dict[int, Any]]:
    """By input and axis, the sizes that the configs fix. Old exporters declared even these as dynamic."""
    if spec.role == "safety_checker":
        preprocessor = json.loads(export.files.get("feature_extractor/preprocessor_config.json", b"{}"))
        crop = preprocessor.get("crop_size", 224)
        side = crop.get("height") if isinstance(crop, dict) else crop
        return {"clip_input": {1: 3, 2: side, 3: side}}
    if spec.role != "denoiser":
        return {}
    time_width = (config.get("projection_class_embeddings_input_dim") or 0) - (
        spec.geometry.pooled_width or 0
    )
    return {
        "sample": {1: config["in_channels"]},
        "encoder_hidden_states": {2: config.get("cross_attention_dim")},
        "text_embeds": {1: spec.geometry.pooled_width},
        "time_ids": {1: time_width // (config.get("addition_time_embed_dim") or 1)},
        "timestep_cond": {1: config.get("time_cond_proj_dim")},
    }


def _fix_widths(inputs: dict[str, ir.Value], widths: dict[str, dict[int, Any]], label: str) -> None:
    for name in inputs.keys() & widths.keys():
        sizes = list(inputs[name].shape or ())
        for axis, width in widths[name].items():
            declared = sizes[axis] if axis < len(sizes) else 0
            if not isinstance(width, int) or (isinstance(declared, int) and declared != width):
                raise SourceError(
                    f"{label} takes {name} of shape {inputs[name].shape}, where its config says {width} for "
                    f"axis {axis}. Set `family`, or name a diffusers folder that describes it in `config`."
                )
            sizes[axis] = width
        inputs[name].shape = ir.Shape(sizes)


def _convert_to_fp16(export: OnnxCheckpoint, foreign: ForeignGraph, spec: GraphSpec) -> list[str]:
    """Convert the graph, and give the sentences for the card on what stays in fp32."""
    graph, label = foreign.model.graph, export.graphs[spec.component].label
    if untyped := next(
        (node for node in graph if any(v.type is None and v.uses() for v in node.outputs)), None
    ):
        raise BuildError(
            f"{label} cannot be converted to fp16, because the result of its {untyped.op_type} has no known "
            f"type. {export.advice}"
        )

    modules = {scope_of(node) for node in graph}
    for pattern in spec.keep_fp32:
        if not any(names_module(pattern, module) for module in modules):
            raise BuildError(f"keep_fp32: the nodes of {label} name no module {pattern!r}.")
    upcast = bool(spec.config.get("upcast_attention"))
    # A text encoder adds a causal mask that is far outside fp16.
    wide_scores = upcast or spec.role == "text_encoder"
    is_kept = cache(lambda module: any(names_module(pattern, module) for pattern in spec.keep_fp32))
    HalvingPass(foreign.tensors, is_kept, wide_scores=wide_scores)(foreign.model)
    return ["Attention scores are computed in fp32, as the source's upcast_attention asks."] if upcast else []
