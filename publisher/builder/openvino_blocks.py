"""Spells out MatMulNBits as the chain of operators in which OpenVINO keeps compressed weights.

Its own reading of that operator copies every weight into memory. Its plugins fuse this chain into one
product with weights of 4 or 8 bits.
"""

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor
from onnx.numpy_helper import from_array

from publisher.targets.block_forms import INT8_ACCURACY

_CODE_TYPES = {4: onnx.TensorProto.UINT4, 8: onnx.TensorProto.UINT8}


def _settings(node: onnx.NodeProto) -> dict[str, int]:
    return {attribute.name: attribute.i for attribute in node.attribute}


def block_products(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type == "MatMulNBits"]


def allows_rounded_activations(products: list[onnx.NodeProto]) -> bool:
    return any(_settings(node).get("accuracy_level") == INT8_ACCURACY for node in products)


def _chain(
    node: onnx.NodeProto, tensors: dict[str, onnx.TensorProto]
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """The nodes and the new constants. The codes and the scales keep their bytes, under other shapes."""
    settings, (x, codes, scales) = _settings(node), node.input
    rows, width, bits, size = (settings[name] for name in ("N", "K", "bits", "block_size"))
    tensors[codes].data_type = _CODE_TYPES[bits]
    tensors[codes].dims[:], tensors[scales].dims[:] = (rows, width // size, size), (rows, width // size, 1)
    floats = tensors[scales].data_type
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"{node.name}_{len(nodes)}_{operator}"
        nodes.append(make_node(operator, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    zero = make_tensor(f"{node.name}_zero", _CODE_TYPES[bits], [], bytes([1 << bits - 1]), raw=True)
    shape = from_array(np.array([rows, width], np.int64), f"{node.name}_shape")
    steps = add("Sub", add("Cast", codes, to=floats), add("Cast", zero.name, to=floats))
    matrix = add("Reshape", add("Mul", steps, scales), shape.name)
    nodes.append(make_node("MatMul", [x, add("Transpose", matrix, perm=[1, 0])], node.output, node.name))
    return nodes, [zero, shape]


def spell_out_blocks(graph: onnx.GraphProto) -> None:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    nodes, constants, reshaped = [], [], set[str]()
    for node in graph.node:
        chain, own = _chain(node, tensors) if node.op_type == "MatMulNBits" else ([node], [])
        nodes += chain
        constants += own
        reshaped.update(node.input[1:] if own else ())
    declared = [value for value in graph.value_info if value.name not in reshaped]
    for field, items in (("node", nodes), ("value_info", declared)):
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    graph.initializer.extend(constants)
