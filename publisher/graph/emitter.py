"""Adds nodes, constants and weight placeholders to an ONNX graph."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash
from numpy.typing import NDArray

from publisher.artifact.manifest import Port
from publisher.template import WEIGHTS_FILE, Weight

FP32 = ir.DataType.FLOAT
FP16 = ir.DataType.FLOAT16
BF16 = ir.DataType.BFLOAT16
NARROW_FLOATS = (FP16, BF16)
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL
# By the name of a precision's arithmetic.
FLOAT_TYPES = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
MICROSOFT = "com.microsoft"
RMS_NORM = "SimplifiedLayerNormalization"
# The key under which a constant of 16 bits keeps its fp32 bytes.
UNROUNDED = "unrounded"


@dataclass(frozen=True)
class Dim:
    """A size known only at run time. Equal names mean equal sizes; `value` has this size along `axis`."""

    name: str
    value: ir.Value | None = field(default=None, compare=False)
    axis: int = field(default=0, compare=False)

    def __mul__(self, other: "Size") -> "Dim":
        return Dim(f"( {self.name} ) * ( {other} )")

    def __str__(self) -> str:
        return self.name

    __rmul__ = __mul__


Size = int | Dim


def sizes_of(value: ir.Value) -> tuple[Size, ...]:
    assert value.shape is not None, value
    return tuple(
        size if isinstance(size, int) else Dim(str(size), value, axis)
        for axis, size in enumerate(value.shape)
    )


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None, value
    return value.dtype


def port_of(value: ir.Value) -> Port:
    """Of anyone's graph, where a type, a size or the rank may be unknown."""
    sizes = ["..."] if value.shape is None else value.shape
    return Port(
        name=value.name or "",
        dtype=value.dtype.numpy().name if value.dtype else "?",
        shape=tuple(size if isinstance(size, int | str) else size.value or "?" for size in sizes),
    )


def weight_of(value: ir.Value | None) -> Weight | None:
    return None if value is None else value.meta.get("weight")


def unrounded_constants(graph: ir.Graph) -> dict[str, bytes]:
    return {
        name: value.meta[UNROUNDED] for name, value in graph.initializers.items() if UNROUNDED in value.meta
    }


def number_of(value: ir.Value | None) -> float | None:
    """The number that a scalar constant holds, as it was before any rounding to 16 bits."""
    if value is None or value.const_value is None or weight_of(value) or value.const_value.shape.rank():
        return None
    exact = value.meta.get(UNROUNDED)
    return float(value.const_value.numpy() if exact is None else np.frombuffer(exact, np.float32)[0])


def scope_of(node: ir.Node) -> str:
    """The name of the module that emitted the node."""
    return (node.name or "").rpartition("/")[0]


def onnx_shape(sizes: Sequence[Size]) -> ir.Shape:
    return ir.Shape([size if isinstance(size, int) else size.name for size in sizes])


class Emitter:
    """Appends to the graph, or inserts inside `before`. Equal nodes are emitted once.

    An operator is named `Add`, or `ms.GroupNorm` for the com.microsoft domain.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.opset = graph.opset_imports[""]
        self.scope = ""
        self._anchor: ir.Node | None = None
        self._emitted: dict[object, Sequence[ir.Value]] = {}

    @contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        self._anchor, self.scope, self._emitted = node, scope_of(node), {}
        yield
        self._anchor = None

    @contextmanager
    def after(self, node: ir.Node) -> Iterator[None]:
        """The emitted nodes are inserted between `node` and what followed it."""
        marker = ir.node("Identity", [], num_outputs=0, name=node.name)
        self.graph.insert_after(node, marker)
        with self.before(marker):
            yield
        self.graph.remove(marker)

    def node(
        self, operator: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Outputs take the type of the first input."""
        key = (operator, *inputs, repr(attributes), outputs)
        if key not in self._emitted:
            domain, _, op_type = operator.rpartition(".")
            node = ir.node(
                op_type, inputs, attributes, domain=MICROSOFT if domain else "", num_outputs=outputs
            )
            node.name = f"{self.scope}/{op_type}"
            assert inputs[0] is not None
            for output in node.outputs:
                output.dtype = dtype_of(inputs[0])
            if self._anchor is None:
                self.graph.append(node)
            else:
                self.graph.insert_before(self._anchor, node)
            self._emitted[key] = node.outputs
        return self._emitted[key]

    def op(
        self,
        operator: str,
        *inputs: ir.Value | None,
        dtype: ir.DataType | None = None,
        shape: Sequence[Size] | None = None,
        **attributes: Any,
    ) -> ir.Value:
        (output,) = self.node(operator, inputs, 1, **attributes)
        if dtype is not None:
            output.dtype = dtype
        if shape is not None:
            output.shape = onnx_shape(shape)
        return output

    def elementwise(
        self, operator: str, first: ir.Value, *others: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """An operator whose result has the shape of its first input."""
        output = self.op(operator, first, *others, **attributes)
        output.shape = first.shape
        return output

    def copy(self, value: ir.Value) -> ir.Value:
        """A new value with the same numbers, even where one was emitted before."""
        self._emitted.pop(("Identity", value, "{}", 1), None)
        return self.elementwise("Identity", value)

    def set_shape(self, value: ir.Value, sizes: Sequence[Size]) -> None:
        value.shape = onnx_shape(sizes)

    def constant(self, array: NDArray[Any], unrounded: bytes = b"") -> ir.Value:
        """`unrounded` has the fp32 bytes of an array of 16-bit floats."""
        content = f"{array.dtype}{array.shape}".encode() + array.tobytes() + unrounded
        name = f"constant_{xxhash.xxh3_64_hexdigest(content)}"
        if name not in self.graph.initializers:
            value = self._initializer(ir.tensor(array, name=name))
            value.meta.update({UNROUNDED: unrounded} if unrounded else {})
        return self.graph.initializers[name]

    def ints(self, *values: int) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def numbers(self, array: NDArray[Any], dtype: ir.DataType) -> ir.Value:
        """A constant of this type. In 16 bits it remembers its fp32 numbers, for the checks."""
        if dtype not in NARROW_FLOATS:
            return self.constant(array.astype(dtype.numpy(), order="C"))
        exact = array.astype(np.float32, order="C")
        return self.constant(exact.astype(dtype.numpy()), exact.tobytes())

    def scalar(self, number: float, like: ir.Value) -> ir.Value:
        return self.numbers(np.array(number), dtype_of(like))

    def weight(self, weight: Weight, dtype: ir.DataType) -> ir.Value:
        """A placeholder for an initializer that the checkpoint will fill."""
        suffix = xxhash.xxh3_64_hexdigest(f"{dtype}{weight.model_dump_json()}".encode())[:8]
        name = f"{next(weight.loads()).name}.{suffix}"
        if name not in self.graph.initializers:
            length = math.prod(weight.shape) * int(dtype.itemsize)
            tensor = ir.ExternalTensor(
                WEIGHTS_FILE, 0, length, dtype, shape=ir.Shape(weight.shape), name=name
            )
            self._initializer(tensor).meta["weight"] = weight
        return self.graph.initializers[name]

    def _initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.dims, const_value=tensor)  # type: ignore[arg-type]
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (weight := weight_of(value)) and dtype.is_floating_point():
            return self.weight(weight, dtype)
        output = self.elementwise("Cast", value, to=int(dtype))
        output.dtype = dtype
        return output

    def transpose(self, value: ir.Value, *order: int) -> ir.Value:
        if list(order) == sorted(order):
            return value
        sizes = sizes_of(value)
        moved = [axis for axis in order if sizes[axis] != 1]
        shape = [sizes[axis] for axis in order]
        if moved == sorted(moved):
            return self.reshape(value, shape)
        return self.op("Transpose", value, perm=list(order), shape=shape)

    def reshape(self, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        """Computes sizes at run time only where more than one of them cannot be copied from the input."""
        if weight := weight_of(value):
            return self.weight(weight.reshape(*sizes), dtype_of(value))  # type: ignore[arg-type]
        producer = value.producer()
        earlier = producer.inputs[0] if producer and producer.op_type == "Reshape" else None
        value = value if earlier is None or earlier.shape is None else earlier
        current = sizes_of(value)
        if tuple(sizes) == current:
            return value
        wanted = [
            0 if isinstance(size, Dim) and current[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(sizes)
        ]
        if sum(isinstance(size, Dim) for size in wanted) > 1:
            return self.op("Reshape", value, self.shape_tensor(sizes), shape=sizes)
        target = self.ints(*(size if isinstance(size, int) else -1 for size in wanted))
        return self.op("Reshape", value, target, shape=sizes)

    def shape_tensor(self, sizes: Sequence[Size]) -> ir.Value:
        """The sizes as an int64 vector: a constant where all are fixed."""
        origins = [size.value for size in sizes if isinstance(size, Dim)]
        if not origins:
            return self.ints(*sizes)  # type: ignore[arg-type]
        for origin in origins:
            if origin is not None and sizes_of(origin) == tuple(sizes):
                return self.op("Shape", origin, dtype=INT64)
        parts = [self.size_vector(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def size_vector(self, size: Size) -> ir.Value:
        """One size as an int64 vector."""
        if isinstance(size, int):
            return self.ints(size)
        return self.op("Gather", self.op("Shape", size.value, dtype=INT64), self.ints(size.axis))

    def split(self, value: ir.Value, parts: int, axis: int = -1) -> Sequence[ir.Value]:
        sizes = list(sizes_of(value))
        whole = sizes[axis]
        assert isinstance(whole, int)
        sizes[axis] = whole // parts
        outputs = self.node("Split", [value, self.ints(*[whole // parts] * parts)], parts, axis=axis)
        for output in outputs:
            output.shape = onnx_shape(sizes)
        return outputs

    def reduce(self, operator: str, value: ir.Value, *axes: int) -> ir.Value:
        """Along the axes, by default the last one. They are kept, with a size of 1."""
        sizes, axes = list(sizes_of(value)), axes or (-1,)
        for axis in axes:
            sizes[axis] = 1
        if self.opset >= 18 or operator == "ReduceSum":
            return self.op(operator, value, self.ints(*axes), shape=sizes)
        return self.op(operator, value, axes=list(axes), shape=sizes)


def operator_of(node: ir.Node | None) -> str | None:
    """The node's operator as the emitter names it."""
    if node is None:
        return None
    return f"ms.{node.op_type}" if node.domain == MICROSOFT else node.op_type


def replace(node: ir.Node, outputs: Sequence[ir.Value | None]) -> None:
    """Hand a node's uses over to new values, which take its outputs' shapes, and remove it."""
    graph = node.graph
    assert graph is not None
    for old, new in zip(node.outputs, outputs, strict=False):
        if new is not None:
            new.shape = old.shape
            name = old.name
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name, new.name = None, name
    graph.remove(node, safe=True)


def is_fused(node: ir.Node) -> bool:
    """Whether the operator is onnxruntime's own. One of those lies in the standard domain."""
    return node.domain == MICROSOFT or (node.domain, node.op_type) == ("", RMS_NORM)
