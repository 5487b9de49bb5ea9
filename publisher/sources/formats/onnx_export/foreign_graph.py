"""Someone else's ONNX graph, read without its weights, which are read one at a time when needed."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.shape_inference import InferenceError
from onnx_ir.passes import common as passes

from publisher.arrays import Array
from publisher.artifact.external_data import fields
from publisher.artifact.onnx_outline import read_outline
from publisher.checkpoint import StoredTensor
from publisher.errors import SourceError
from publisher.sources.formats.onnx_pipeline import ExportedGraph
from publisher.sources.formats.zeros import has_hole
from publisher.template import WEIGHTS_FILE

_GRAPH, _INITIALIZER = 7, 5
# Smaller tensors may be shapes and axes, which a runtime needs inside the graph.
LARGEST_EMBEDDED = 1024
# Up to this size a tensor may be an attention mask, whose infinities are no damage.
_LARGEST_MASK = 2**16

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_LAYERS = ("Conv", "NhwcConv", "MatMul", "Gemm", "Attention", "Gather")

_MALFORMED = (ValueError, TypeError, LookupError, AssertionError, RuntimeError, DecodeError, InferenceError)


@dataclass(frozen=True)
class ForeignGraph:
    """A graph and its large tensors. Those initializers are placeholders; the rest hold their values."""

    model: ir.Model
    tensors: dict[str, StoredTensor]


def placeholder(name: str, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.ExternalTensor:
    """Stands in a graph for a tensor that is not in memory."""
    length = math.prod(shape) * int(dtype.itemsize)
    return ir.ExternalTensor(WEIGHTS_FILE, 0, length, dtype, shape=ir.Shape(shape), name=name)


@contextmanager
def reporting_invalid(label: str) -> Iterator[None]:
    """Report a malformed graph, which the ONNX libraries meet with whatever error comes first."""
    try:
        yield
    except _MALFORMED as error:
        raise SourceError(f"{label} is not a valid ONNX model: {error.__cause__ or error}") from error


def _read(path: Path, offset: int, size: int) -> Array:
    return np.fromfile(path, np.uint8, size, offset=offset)


def _read_embedded(graph: ExportedGraph, start: int, end: int) -> Array:
    with reporting_invalid(graph.label):
        proto = onnx.TensorProto.FromString(_read(graph.model, start, end - start).tobytes())
        return onnx.numpy_helper.to_array(proto).copy()


def copy_of(tensor: ir.TensorProtocol) -> Array:
    """The values of a tensor that is in memory, as a new array."""
    return np.array(tensor.numpy())


def _external_reader(graph: ExportedGraph, tensor: ir.ExternalTensor) -> Callable[[], Array]:
    path, offset = graph.data[str(tensor.location)], tensor.offset or 0
    dtype, shape, size = tensor.dtype.numpy(), tensor.shape.numpy(), tensor.nbytes
    if offset < 0 or offset + size > path.stat().st_size:
        raise SourceError(
            f"The weights of {graph.label} are truncated: {tensor.name} ends at byte {offset + size:,}, "
            f"and its file has {path.stat().st_size:,}. Download or copy it again."
        )
    return lambda: _read(path, offset, size).view(dtype).reshape(shape)


def _mapper(graph: ExportedGraph, tensor: ir.TensorProtocol) -> Callable[[], Array] | None:
    """What maps the tensor into memory, if it lies aligned in a data file."""
    if not isinstance(tensor, ir.ExternalTensor) or tensor.dtype not in FLOATS:
        return None
    path, offset, dtype = graph.data[str(tensor.location)], tensor.offset or 0, tensor.dtype.numpy()
    if offset % dtype.itemsize:
        return None
    return partial(np.memmap, path, dtype, "c", offset, tuple(tensor.shape.numpy()))


def _embedded_readers(graph: ExportedGraph, proto: onnx.ModelProto) -> dict[str, Callable[[], Array]]:
    with graph.model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        spans = [
            (start, end)
            for outer, first, last in fields(data, 0, len(data))
            if outer == _GRAPH
            for inner, start, end in fields(data, first, last)
            if inner == _INITIALIZER
        ]
    pairs = zip(proto.graph.initializer, spans, strict=True)
    return {tensor.name: partial(_read_embedded, graph, *span) for tensor, span in pairs}


def _unread_weights(graph: ExportedGraph, model: ir.Model) -> set[str]:
    """The weights after the last hidden state but one, where the pipeline reads that state alone."""
    states = [value for value in model.graph.outputs if (value.name or "").startswith("hidden_states")]
    if not graph.last_layer_unread or len(states) < 2:
        return set()
    needed: set[ir.Value | None] = {states[-2]}
    for node in reversed(model.graph):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
    return {name for name, value in model.graph.initializers.items() if value not in needed}


def _read_weight(graph: ExportedGraph, name: str, read: Callable[[], Array], *, may_be_zero: bool) -> Array:
    """Read a weight and refuse a damaged one, since the checks hold an export only against itself."""
    array = read()
    if has_hole(name, array, may_be_zero=may_be_zero):
        raise SourceError(
            f"The weights of {graph.label} have a stretch of zeros in {name}, as an unfinished download has. "
            "Download or copy them again."
        )
    return array


def _detach_weights(
    graph: ExportedGraph, model: ir.Model, embedded: dict[str, Callable[[], Array]]
) -> ForeignGraph:
    for node in model.graph.all_nodes():
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR and isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(
                    name, ir.tensor(_external_reader(graph, attribute.value)())
                )
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    tensors, unread = {}, _unread_weights(graph, model)
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        if isinstance(tensor, ir.ExternalTensor):
            read = _external_reader(graph, tensor)
        else:
            read = embedded.get(name) or partial(copy_of, tensor)
        if tensor.nbytes <= LARGEST_EMBEDDED or (tensor.nbytes <= _LARGEST_MASK and np.isinf(read()).any()):
            value.const_value = ir.tensor(read(), name=name)
        else:
            is_weight = tensor.dtype.is_floating_point() and any(
                node.op_type in _LAYERS for node in value.consumers()
            )
            checked = (
                partial(_read_weight, graph, name, read, may_be_zero=name in unread) if is_weight else read
            )
            tensors[name] = StoredTensor(tuple(tensor.shape.numpy()), checked, _mapper(graph, tensor))
            value.const_value = placeholder(name, tensor.dtype, tensors[name].shape)
    return ForeignGraph(model, tensors)


def read_foreign_graph(graph: ExportedGraph) -> ForeignGraph:
    """Read the graph with all its constants as initializers, and none of the large ones in memory."""
    proto = read_outline(graph.model)
    model = ir.serde.deserialize_model(proto)
    passes.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        passes.InlinePass()(model)
    model.graph.sort()
    return _detach_weights(graph, model, _embedded_readers(graph, proto))


def module_of(node: ir.Node) -> str:
    """The module that torch's exporter names a node after: `a.b.0` for `/a/b.0/Conv`. Empty if none."""
    return (node.name or "").strip("/").rpartition("/")[0].replace("/", ".")
