"""Finds the parameters of a network among the constants of a graph that torch exported from it.

The exporter names each node after its module, so the constant that `/mid_block/attentions.0/to_q/MatMul`
reads is that layer's weight, whatever the constant is called. A constant's own name is the second clue.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from publisher.checkpoint import StoredTensor, Tensors
from publisher.networks.tensor_views import reshaped, transposed
from publisher.sources.formats.onnx_export.foreign_graph import FLOATS, ForeignGraph, copy_of, module_of
from publisher.sources.formats.onnx_pipeline import UnrecognisedExport

Shape = tuple[int, ...]
Rename = Callable[[Tensors], Tensors]

# For each operator that is a layer, the parameter that each of its inputs holds.
_LAYERS = {
    "Conv": {1: "weight", 2: "bias"},
    "Gather": {0: "weight"},
    "Gemm": {1: "weight", 2: "bias"},
    "GroupNormalization": {1: "weight", 2: "bias"},
    "LayerNormalization": {1: "weight", 2: "bias"},
    "MatMul": {1: "weight"},
}
# These finish a layer or a norm that is spelled out. They also apply constants that are no parameters.
_ARITHMETIC = {"Mul": {0: "weight", 1: "weight"}, "Add": {0: "bias", 1: "bias"}}
# Equal parameters share one initializer through Identity nodes, and fp16 converters add casts.
_ALIASING = ("Identity", "Cast")
# The most levels that modules which wrap a network for export may add to its names.
_DEEPEST_WRAPPER = 3


@dataclass(frozen=True)
class _Clue:
    """A constant, and the name of the parameter that it may be.

    With `is_parameter` it is certainly some parameter, so that a network without one is another network.
    """

    name: str
    constant: ir.Value
    is_parameter: bool
    is_transposed: bool = False

    @property
    def shape(self) -> Shape:
        return _shape_of(self.constant)[:: -1 if self.is_transposed else 1]

    def fits(self, shape: Shape) -> bool:
        """Whether it has this shape, but for the axes of size 1 that broadcasting needs."""
        return [size for size in self.shape if size != 1] == [size for size in shape if size != 1]


def _shape_of(constant: ir.Value) -> Shape:
    assert constant.const_value is not None
    return tuple(constant.const_value.shape.numpy())


def _float_constants(graph: ir.Graph) -> dict[ir.Value | None, ir.Value]:
    """For each value that is a float tensor of the file or an alias of one, that initializer."""
    constants: dict[ir.Value | None, ir.Value] = {
        value: value
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.dtype in FLOATS and _shape_of(value)
    }
    for node in graph:
        if node.op_type in _ALIASING and node.inputs[0] in constants:
            constants[node.outputs[0]] = constants[node.inputs[0]]
    return constants


def _clues_by_use(graph: ir.Graph, constants: Mapping[ir.Value | None, ir.Value]) -> Iterator[_Clue]:
    for node in graph:
        parts = _LAYERS.get(node.op_type) or _ARITHMETIC.get(node.op_type, {})
        for at, value in enumerate(node.inputs):
            if at in parts and value in constants:
                is_product = node.op_type in ("MatMul", "Gemm") and at == 1
                yield _Clue(
                    f"{module_of(node)}.{parts[at]}",
                    constants[value],
                    is_parameter=node.op_type in _LAYERS,
                    is_transposed=is_product and not node.attributes.get_int("transB"),
                )


def _clues_by_name(constants: Mapping[ir.Value | None, ir.Value]) -> Iterator[_Clue]:
    for value, constant in constants.items():
        if value is not None and value.name and value.uses():
            yield _Clue(value.name, constant, is_parameter=value.name.endswith((".weight", ".bias")))


def _without_prefix(clues: Collection[_Clue], prefix: str, rename: Rename) -> list[_Clue]:
    """The clues that have the prefix, under the names that the network's parameters have today."""
    inside = [clue for clue in clues if clue.name.startswith(prefix)]
    # `rename` takes tensors, so each name gets an empty one by which to know it afterwards.
    markers = {clue.name.removeprefix(prefix): StoredTensor((), partial(np.zeros, ())) for clue in inside}
    current = {id(marker): name for name, marker in rename(markers).items()}
    names = {prefix + name: current.get(id(marker), "") for name, marker in markers.items()}
    return [replace(clue, name=names[clue.name]) for clue in inside]


def _unwrapped(clues: Collection[_Clue], parameters: Collection[str], rename: Rename) -> list[_Clue]:
    """The clues without the prefix of any wrapper, which is the one that leaves most parameters' names."""
    paths = [clue.name.split(".")[:-1] for clue in clues if clue.is_parameter]
    prefixes = {
        "".join(f"{part}." for part in path[:depth])
        for path in paths
        for depth in range(_DEEPEST_WRAPPER + 1)
    }
    readings = (_without_prefix(clues, prefix, rename) for prefix in sorted(prefixes or {""}))
    return max(readings, key=lambda reading: len({clue.name for clue in reading}.intersection(parameters)))


def _folded(name: str, shape: Shape, clues: Collection[_Clue], taken: Collection[ir.Value]) -> _Clue | None:
    """A table that is always looked up whole is folded into a constant, which the module around it adds."""
    added = f"{name.rsplit('.', 2)[0]}.bias"
    found = [clue for clue in clues if clue.name == added and clue.constant not in taken and clue.fits(shape)]
    return found[0] if len(found) == 1 and len(shape) == 2 else None


def _tensor(foreign: ForeignGraph, clue: _Clue, shape: Shape) -> StoredTensor:
    constant = clue.constant
    assert constant.name and constant.const_value is not None
    stored = foreign.tensors.get(constant.name) or StoredTensor(
        _shape_of(constant), partial(copy_of, constant.const_value)
    )
    tensor, mapped = reshaped(transposed(stored) if clue.is_transposed else stored, shape), stored.map
    if mapped is None:
        return tensor
    return replace(tensor, map=lambda: (mapped().T if clue.is_transposed else mapped()).reshape(shape))


def require_plain_graph(component: str, model: ir.Model) -> None:
    """Refuse a graph whose weights, by the look of it, are no longer those of its network."""
    if model.producer_name == "publisher":
        raise UnrecognisedExport(f"{component} was built by this tool, which rearranges weights")
    for node in model.graph.all_nodes():
        if "Quantize" in node.op_type or node.op_type.endswith(("Integer", "NBits")):
            raise UnrecognisedExport(f"{component} is quantized already")
        if node.domain:
            raise UnrecognisedExport(f"{component} has fused operators already, such as {node.op_type[:100]}")


def matched_weights(
    component: str, foreign: ForeignGraph, parameters: Mapping[str, Shape], rename: Rename
) -> Tensors:
    """The graph's tensor for each of the parameters that it has, which must be all that it has.

    `rename` gives tensors the names that `parameters` uses. No weight is read.
    """
    graph = foreign.model.graph
    constants = _float_constants(graph)
    uses, names = list(_clues_by_use(graph, constants)), list(_clues_by_name(constants))
    clues = [*_unwrapped(uses, parameters, rename), *_unwrapped(names, parameters, rename)]
    chosen: dict[str, _Clue] = {}
    for clue in clues:
        # One that does not fit is kept for want of a better, so that the caller can say what its shape is.
        if clue.name in parameters and (
            clue.name not in chosen
            or (clue.fits(parameters[clue.name]) and not chosen[clue.name].fits(parameters[clue.name]))
        ):
            chosen[clue.name] = clue
    taken = {clue.constant for clue in chosen.values()}
    for name in sorted(parameters.keys() - chosen.keys()):
        if folded := _folded(name, parameters[name], clues, taken):
            chosen[name] = folded
    for clue in (*uses, *names):
        if clue.is_parameter and clue.constant not in taken:
            if clue.name.startswith("."):
                raise UnrecognisedExport(f"the nodes of {component} are not named after their modules")
            raise UnrecognisedExport(f"{component} has a weight, {clue.name[:100]}, that its config does not")
    return {
        name: _tensor(foreign, clue, parameters[name] if clue.fits(parameters[name]) else clue.shape)
        for name, clue in chosen.items()
    }
