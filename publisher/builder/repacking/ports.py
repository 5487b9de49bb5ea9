"""Gives someone else's graph the inputs and outputs that an artifact's consumers expect."""

import onnx_ir as ir

from publisher.builder.exports.original_graph import distribution_of
from publisher.errors import SourceError
from publisher.families.slots import Role
from publisher.graph.emitter import Emitter, dtype_of
from publisher.sources.formats.onnx_export.foreign_graph import FLOATS
from publisher.template import GraphSpec

_INPUTS: dict[Role, tuple[str, ...]] = {
    "text_encoder": ("input_ids",),
    "denoiser": ("sample", "timestep", "encoder_hidden_states"),
    "encoder": ("sample",),
    "decoder": ("latent_sample",),
    "safety_checker": ("clip_input", "images"),
}
_CONDITIONS = ("text_embeds", "time_ids", "timestep_cond")


def checked_inputs(graph: ir.Graph, spec: GraphSpec, label: str) -> dict[str, ir.Value]:
    """The graph's inputs by name, if they are those of its role."""
    inputs, usual = {value.name or "": value for value in graph.inputs}, _INPUTS[spec.role]
    names = [name for name in inputs if spec.role != "denoiser" or name not in _CONDITIONS]
    if sorted(names) != sorted(usual):
        raise SourceError(
            f"{label} takes {', '.join(inputs)}, where a {spec.component} takes {', '.join(usual)}. "
            "Build from the checkpoint that it was made from."
        )
    if untyped := [name for name, value in inputs.items() if value.shape is None or value.dtype is None]:
        raise SourceError(f"{label} declares no shape or no type for its input {untyped[0]}.")
    return inputs


def output_mean(encoder: ir.Graph, channels: int, label: str) -> None:
    """Output the mean and the whole distribution, which leaves any sampling in the graph unused."""
    parameters, sample = distribution_of(encoder), encoder.inputs[0]
    if parameters is None or sample.shape is None or sample.shape.rank() != 4:
        raise SourceError(f"{label} is not a VAE encoder.")
    for value in encoder.outputs:
        value.name = f"{value.name}.unused"
    emit = Emitter(encoder)
    emit.scope = "mean"
    mean = emit.op("Slice", parameters, emit.ints(0), emit.ints(channels), emit.ints(1))
    batch, _, *sides = sample.shape
    sides = [
        side // 8 if isinstance(side, int) else ir.SymbolicDim(side.value and f"{side} / 8") for side in sides
    ]
    for value, name, width in (
        (mean, "latent_sample", channels),
        (parameters, "latent_parameters", 2 * channels),
    ):
        value.name, value.shape = name, ir.Shape([batch, width, *sides])
    encoder.outputs[:] = [mean, parameters]


def lift_timestep(graph: ir.Graph, timestep: ir.Value) -> None:
    """Give a scalar timestep rank 1: one for each image, where the graph only unsqueezes it."""
    users = list(timestep.consumers())
    if all(user.op_type == "Unsqueeze" and user.graph is graph for user in users):
        timestep.shape = ir.Shape(["steps"])
        for user in users:
            user.outputs[0].replace_all_uses_with(timestep)
            graph.remove(user, safe=True)
        return
    timestep.shape = ir.Shape([1])
    uses, emit = list(timestep.uses()), Emitter(graph)
    with emit.before(graph[0]):
        scalar = emit.op("Squeeze", timestep)
    for user, at in uses:
        user.replace_input_with(at, scalar)


def retype_input(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    """Give an input another type, and cast it back inside the graph."""
    former, uses, emit = dtype_of(value), list(value.uses()), Emitter(graph)
    value.dtype = dtype
    with emit.before(graph[0]):
        inside = emit.cast(value, former)
    for user, at in uses:
        if (
            user.op_type == "Cast"
            and user.outputs[0].dtype == dtype
            and not user.outputs[0].is_graph_output()
        ):
            user.outputs[0].replace_all_uses_with(value)
        else:
            user.replace_input_with(at, value if user.op_type == "Shape" else inside)


def set_float_ports(graph: ir.Graph, dtype: ir.DataType) -> None:
    """Give the float inputs and outputs this type, except the timestep, which fp16 would round."""
    for value in graph.inputs:
        if value.dtype in FLOATS and value.dtype != dtype and value.name != "timestep":
            retype_input(graph, value, dtype)
    emit = Emitter(graph)
    emit.scope = "outputs"
    for at, value in enumerate(list(graph.outputs)):
        if value.dtype in FLOATS and value.dtype != dtype:
            name, outside = value.name, emit.cast(value, dtype)
            value.name, outside.name = f"{name}.inside", name
            graph.outputs[at] = outside
