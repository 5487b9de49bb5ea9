"""Turns products with a weight matrix, and lookups in one, into those that read it from blocks."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from publisher.graph.emitter import Emitter, dtype_of, replace, scope_of, weight_of
from publisher.graph.passes.rewriting import NodePass, inputs_of
from publisher.targets.block_forms import INT8_ACCURACY, BlockForm
from publisher.template import BlockGrid, Weight

_SIGNED = {4: ir.DataType.INT4, 8: ir.DataType.INT8}
_TABLE_BLOCK = 32


@dataclass(frozen=True)
class BlockLayer:
    """A use of a matrix that blocks can serve. `matrix` has a row for each result, or for each token.

    `is_per_picture` says that it multiplies one vector for each picture, such as the timestep's embedding.
    """

    module: str
    matrix: Weight
    is_table: bool = False
    is_per_picture: bool = False

    @property
    def tensors(self) -> list[str]:
        return [load.name for load in self.matrix.loads()]


def block_layer(node: ir.Node) -> BlockLayer | None:
    """The layer, if the node is a linear one or an embedding."""
    if node.op_type not in ("MatMul", "Gather"):
        return None
    first, second = inputs_of(node)
    weight = weight_of(second if node.op_type == "MatMul" else first)
    if weight is None or len(weight.shape) != 2 or weight.shape[1] % 2 or not weight.is_rearrangement:
        return None
    if node.op_type == "Gather":
        fits = node.attributes.get_int("axis", 0) == 0 and weight.shape[1] % _TABLE_BLOCK == 0
        return BlockLayer(scope_of(node), weight, is_table=True) if fits and second.shape else None
    # Some targets have convolutions as products. Those stay in floats, as on the others.
    if first.shape is None or any(len(load.shape) != 2 for load in weight.loads()):
        return None
    return BlockLayer(scope_of(node), weight.transpose(1, 0), is_per_picture=len(first.shape) <= 2)


def _lookup(emit: Emitter, node: ir.Node, table: Weight, bits: int) -> ir.Value:
    """In standard operators, which every target has. Only the rows that are looked up become floats."""
    indices, dtype = inputs_of(node)[1], dtype_of(node.outputs[0])
    grid = BlockGrid(bits=bits, size=_TABLE_BLOCK, layout="signed", scale_type=dtype.numpy().name)
    codes, scales = table.in_blocks(grid)
    steps = emit.cast(emit.op("Gather", emit.weight(codes, _SIGNED[bits]), indices), dtype)
    rows = emit.op("Mul", steps, emit.op("Gather", emit.weight(scales, dtype), indices))
    return emit.op("Reshape", rows, emit.ints(*[0] * len(indices.shape or ()), table.shape[1]))


class BlockConversionPass(NodePass):
    """`bits` has the tensors to convert. With `rounds_activations`, products over tokens count in 8 bits."""

    def __init__(self, bits: Mapping[str, int], form: BlockForm, *, rounds_activations: bool) -> None:
        self.bits, self.form, self.rounds_activations = bits, form, rounds_activations

    def rewrite(self, emit: Emitter, node: ir.Node) -> bool:
        layer = block_layer(node)
        if layer is None or layer.tensors[0] not in self.bits:
            return False
        bits = max(self.bits[name] for name in layer.tensors)
        if layer.is_table:
            replace(node, [_lookup(emit, node, layer.matrix, bits)])
        else:
            replace(node, [self._product(emit, inputs_of(node)[0], layer, bits)])
        return True

    def _product(self, emit: Emitter, x: ir.Value, layer: BlockLayer, bits: int) -> ir.Value:
        form, dtype, (rows, width) = self.form, dtype_of(x), layer.matrix.shape
        size, matrix = form.size_for(width), layer.matrix
        if missing := -width % size:
            # Not every kernel takes a last block that is cut short.
            x = emit.op("Pad", x, emit.ints(*[0] * (2 * len(x.shape or ()) - 1), missing))
            matrix = matrix.pad(1, width + missing)
        is_standard = form.operator == "DequantizeLinear"
        grid = BlockGrid(
            bits=bits,
            size=size,
            layout="transposed" if is_standard else "unsigned",
            positive_scales=form.positive_scales,
            scale_type=dtype.numpy().name,
        )
        codes, scales = matrix.in_blocks(grid)
        stored = emit.weight(codes, _SIGNED[bits] if is_standard else ir.DataType.UINT8)
        inputs = stored, emit.weight(scales, dtype)
        if is_standard:
            return emit.op(
                "MatMul", x, emit.op("DequantizeLinear", *inputs, dtype=dtype, axis=0, block_size=size)
            )
        attributes = {"K": matrix.shape[1], "N": rows, "bits": bits, "block_size": size}
        if self.rounds_activations and not layer.is_per_picture:
            attributes["accuracy_level"] = INT8_ACCURACY
        return emit.op("ms.MatMulNBits", x, *inputs, **attributes)  # type: ignore[arg-type]
