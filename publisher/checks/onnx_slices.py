"""Makes an ONNX model of each slice of an ONNX model. Nodes and initializers are copied as they are."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_graph, make_model, make_tensor_value_info

from publisher.arrays import Arrays
from publisher.checks.slices import Operation, Slice, SlicedGraph, cut, elements_for_codes
from publisher.runtime.graphs import Graph


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and the values around it that its branches read."""
    yield from filter(None, node.input)
    for branch in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in branch.input} | {tensor.name for tensor in branch.initializer}
        own.update(name for inner in branch.node for name in inner.output)
        yield from (name for inner in branch.node for name in _names_read(inner) if name not in own)


def _elements(tensor: onnx.TensorProto) -> int:
    count = math.prod(tensor.dims)
    return elements_for_codes(count) if tensor.data_type == onnx.TensorProto.UINT8 else count


def _operations(graph: onnx.GraphProto) -> list[Operation]:
    """The initializers, then the nodes."""
    return [Operation("", (), [tensor.name], _elements(tensor)) for tensor in graph.initializer] + [
        Operation(node.name, [*_names_read(node)], [*filter(None, node.output)], 0, node.op_type == "Shape")
        for node in graph.node
    ]


def input_like(name: str, array: NDArray[Any]) -> onnx.ValueInfoProto:
    """The declaration of an input with the type and the rank of the array."""
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return make_tensor_value_info(name, element, [None] * array.ndim)


def input_types(graph: onnx.GraphProto) -> dict[str, np.dtype[Any]]:
    return {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in graph.input
    }


def sliced_onnx(
    model: onnx.ModelProto, open_model: Callable[[onnx.ModelProto], Graph], *, whole: bool = False
) -> SlicedGraph:
    """`open_model` is given each slice, or `model` itself if that is a single slice or must stay `whole`."""
    graph = model.graph
    operations, outputs = [] if whole else _operations(graph), [value.name for value in graph.output]
    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    first_node = len(graph.initializer)

    def open_slice(part: Slice, inputs: Arrays) -> Graph:
        ports = {name: input_like(name, inputs[name]) for name in part.inputs}
        ports |= {name: onnx.ValueInfoProto(name=name) for name in part.outputs}
        ports |= {name: declared[name] for name in ports if _has_shape(declared.get(name))}
        written = (name for at in part.positions if at >= first_node for name in operations[at].writes)
        body = make_graph(
            [graph.node[at - first_node] for at in part.positions if at >= first_node],
            graph.name,
            [ports[name] for name in part.inputs],
            [ports[name] for name in part.outputs],
            [graph.initializer[at] for at in part.positions if at < first_node],
            value_info=[declared[name] for name in written if name in declared and name not in ports],
        )
        versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
        return open_model(make_model(body, functions=model.functions, **versions))

    slices = cut(operations, set(outputs))
    return SlicedGraph(slices, input_types(graph), outputs, open_slice, lambda: open_model(model))


def _has_shape(value: onnx.ValueInfoProto | None) -> bool:
    return value is not None and value.type.tensor_type.HasField("shape")
