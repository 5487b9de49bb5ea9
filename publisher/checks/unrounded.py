"""Tells a fault from rounding, which in 16 or 8 bits is large enough to hide one.

A graph is sound if two things hold. Each stored weight is the rounding of the exact one that the source
gives. And with those exact weights, in fp32, the graph does what the source does.
Weights in blocks stay as they are stored, and the source is given the same.
"""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from publisher.arrays import Array, Arrays
from publisher.checkpoint import StoredTensor
from publisher.checks.cases import Case
from publisher.checks.onnx_slices import input_like, sliced_onnx
from publisher.checks.openvino_slices import OpenVinoLayers
from publisher.checks.runs import cpu_session, expose
from publisher.checks.stored_blocks import StoredBlocks
from publisher.errors import CheckError
from publisher.graph.emitter import FP32, NARROW_FLOATS, Emitter, dtype_of, replace, sizes_of
from publisher.graph.passes.expansion import ExpansionPass
from publisher.graph.passes.rewriting import inputs_of
from publisher.runtime.graphs import Graph
from publisher.template import Template
from publisher.weights.evaluation import evaluate
from publisher.weights.moving import cast
from publisher.weights.shared_reads import read_once
from publisher.weights.writer import WORKERS

_LAST_PLACE = {"float16": 2**-10, "bfloat16": 2**-7}


@dataclass(frozen=True)
class Unrounded:
    """What a graph was filled from, and the case to run it on.

    `any_size` is the same graph for pictures of any size, which runs in place of one with a large fixed size.
    fp32's own rounding grows with the picture: at 1024x1024, SDXL's VAE encoder makes 1e-3 of it.
    `case` is None where the source itself is rounded. `quantized` says whether integers stand for floats.
    """

    template: Template
    any_size: Template | None
    tensors: Mapping[str, StoredTensor]
    quantized: bool
    case: Case | None


def _is_rounding_of(stored: Array, exact: Array) -> bool:
    if stored.dtype.name in _LAST_PLACE:
        if np.array_equal(stored.view(np.int16), cast(exact, stored.dtype).view(np.int16)):
            return True
        # A float64 weight, rounded once in one and twice in the other, can differ in the last place.
        return bool(
            np.allclose(stored.astype(np.float32), exact, rtol=_LAST_PLACE[stored.dtype.name], atol=2**-24)
        )
    return np.array_equal(stored, np.rint(exact) if stored.dtype.kind == "i" else exact)


def _require_rounding(name: str, stored: Array, exact: Array) -> None:
    if stored.size != exact.size or not _is_rounding_of(stored.reshape(exact.shape), exact):
        problem = (
            "differs from the source by more than rounding" if np.isfinite(stored).all() else "is not finite"
        )
        raise CheckError(f"its weight {name} {problem}.")


def _stored_in_onnx(model: ir.Model, folder: Path) -> Callable[[str], list[Array]]:
    tensors: dict[str, Any] = {name: value.const_value for name, value in model.graph.initializers.items()}

    def read(name: str) -> list[Array]:
        tensor = tensors[name]
        return [np.memmap(folder / tensor.location, tensor.dtype.numpy(), "r", tensor.offset, (tensor.size,))]

    return read


def _stored_in_openvino(converted: Path) -> Callable[[str], list[Array]]:
    layers = OpenVinoLayers(converted)
    constants = layers.constants()

    def read(name: str) -> list[Array]:
        if name not in constants:
            raise CheckError(f"its OpenVINO IR lacks the weight {name}.")
        return [layers.stored(constant) for constant in constants[name]]

    return read


def _dequantize(graph: ir.Graph) -> None:
    """Replace each int8 operator by the float one that it stands for. Weights still count steps."""
    emit = Emitter(graph)
    for node in graph:
        with emit.before(node):
            if node.op_type == "DequantizeLinear" and node.attributes.get_int("axis") is not None:
                codes, step = inputs_of(node)
                trailing = len(sizes_of(codes)) - 1 - node.attributes.get_int("axis", 0)
                result = emit.op("Mul", codes, emit.op("Reshape", step, emit.ints(-1, *[1] * trailing)))
            elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                result = emit.op("Identity", node.inputs[0])
            elif node.op_type == "QLinearConv":
                x, x_step, _, kernel, steps, _, _, _, *bias = node.inputs
                kernel = emit.op("Mul", kernel, emit.op("Reshape", steps, emit.ints(-1, 1, 1, 1)))
                bias = [emit.op("Mul", each, emit.op("Mul", steps, x_step)) for each in bias]
                attributes = {name: attribute.value for name, attribute in node.attributes.items()}
                result = emit.op("Conv", x, kernel, *bias, **attributes)
            elif node.op_type == "DynamicQuantizeMatMul":
                x, matrix, steps, *rest = node.inputs
                result = emit.op("Mul", emit.op("MatMul", x, matrix), steps)
                result = emit.op("Add", result, rest[1]) if rest[1:] else result
            else:
                continue
            replace(node, [result])


def _widen(graph: ir.Graph, template: Template, quantized: bool) -> None:
    """Make fp32 of all that is fp16 or bf16, with each constant as it was before rounding."""
    for name, value in graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        if name not in template.weights and tensor.dtype in NARROW_FLOATS:
            array = tensor.numpy().astype(np.float32)
            if name in template.unrounded_constants:
                array = np.frombuffer(template.unrounded_constants[name], np.float32).reshape(array.shape)
                _require_rounding(name, tensor.numpy(), array)
            value.const_value = ir.tensor(array, name=name)
        if tensor.dtype in NARROW_FLOATS or (quantized and name in template.weights):
            value.dtype = FP32
    for node in graph.all_nodes():
        if node.op_type == "Cast" and node.attributes.get_int("to") in NARROW_FLOATS:
            node.attributes["to"] = ir.AttrInt64("to", int(FP32))
        if node.op_type == "MatMulNBits":
            node.attributes.pop("accuracy_level", None)
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        value.dtype = FP32 if value.dtype in NARROW_FLOATS else value.dtype  # type: ignore[assignment]


def _require_same_blocks(path: Path, converted: Path, names: Collection[str]) -> None:
    in_onnx, in_openvino = _stored_in_onnx(ir.load(path), path.parent), _stored_in_openvino(converted)
    for name in names:
        (written,) = in_onnx(name)
        if not all(np.array_equal(each.view(np.uint8), written.view(np.uint8)) for each in in_openvino(name)):
            raise CheckError(f"its weight {name} changed on its way into OpenVINO IR.")


def run_unrounded(path: Path, converted: Path | None, source: Unrounded) -> Arrays | None:
    """The outputs for `source.case`. Raises CheckError if a stored weight is not the rounding of its exact
    one.

    `converted` is the OpenVINO IR, if that holds the weights that ship.
    """
    model = ir.load(path)
    stored_of = _stored_in_openvino(converted) if converted else _stored_in_onnx(model, path.parent)
    in_blocks = {name: weight for name, weight in source.template.weights.items() if weight.rounding}
    if in_blocks:
        StoredBlocks(path, source.template).require_rounding_of(source.tensors)
    if in_blocks and converted:
        _require_same_blocks(path, converted, in_blocks)
    codes = {
        name: model.graph.initializers[name].const_value
        for name, weight in in_blocks.items()
        if weight.op == "block_codes"
    }
    _widen(model.graph, source.template, source.quantized)
    if source.any_size:
        assert source.any_size.weights == source.template.weights
        model = ir.from_proto(onnx.load_from_string(source.any_size.model))
        _widen(model.graph, source.any_size, source.quantized)
        for name, tensor in codes.items():
            model.graph.initializers[name].const_value = tensor
    graph = model.graph
    weights = {name: weight for name, weight in source.template.weights.items() if name not in codes}
    types = {value.name: dtype_of(value).numpy() for value in graph.initializers.values()}

    def read_weights(names: Collection[str]) -> Arrays:
        exact = {name: weights[name].unrounded() for name in names}
        tensors = read_once(exact.values(), source.tensors)

        def read(name: str) -> Array:
            if name in in_blocks:
                return np.array(stored_of(name)[0], np.float32).reshape(weights[name].shape)
            array = evaluate(exact[name], tensors, types[name])
            for stored in stored_of(name):
                _require_rounding(name, stored, array)
            return array

        with ThreadPoolExecutor(WORKERS) as pool:
            return dict(zip(exact, pool.map(read, exact), strict=True))

    if source.case is None:
        for name in weights:
            read_weights([name])
        return None

    def open_model(part: onnx.ModelProto) -> Graph:
        """With the exact weights as inputs, in place of the stored ones."""
        tensors = list(part.graph.initializer)
        exact = read_weights([tensor.name for tensor in tensors if tensor.name in weights])
        part.graph.ClearField("initializer")
        part.graph.initializer.extend(tensor for tensor in tensors if tensor.name not in exact)
        part.graph.input.extend(input_like(name, array) for name, array in exact.items())
        session = cpu_session(path, part, optimized=False)
        return lambda inputs: session({**inputs, **exact})

    if source.quantized:
        _dequantize(graph)
    ExpansionPass(["LayerNormalization"])(model)
    NameFixPass()(model)
    proto = ir.to_proto(model)
    # What follows an int8 operator is still declared as int8.
    proto.graph.ClearField("value_info")
    expose(proto.graph, source.case.expected)
    return sliced_onnx(proto, open_model)(source.case.inputs)
