"""A graph without its weights, and how each weight is made from a checkpoint's tensors."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from publisher.artifact.manifest import Port
from publisher.checkpoint import Geometry
from publisher.families.slots import Role

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "weights.pb"


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class BlockGrid(Frozen):
    """How a matrix is rounded to `bits` bits, with a scale for each `size` neighbours in a row.

    `layout` says how it is stored:

    - `unsigned`: codes that count from the lowest value, as [rows, blocks, bytes]. MatMulNBits takes these.
    - `signed`: codes that count from zero, as [rows, blocks, size].
    - `transposed`: codes that count from zero, as [columns, rows]. The scales are transposed too.
    """

    bits: int
    size: int
    layout: Literal["unsigned", "signed", "transposed"] = "unsigned"
    positive_scales: bool = False
    # numpy's name for it.
    scale_type: str = "float32"

    @property
    def middle(self) -> int:
        """The unsigned code of zero."""
        return 1 << self.bits - 1


class Weight(Frozen):
    """An expression over checkpoint tensors. Start one with `Weight.stored`."""

    op: Literal[
        "load",
        "rows",
        "reshape",
        "transpose",
        "concat",
        "pad",
        "scale",
        "sum",
        "int8_steps",
        "in_steps",
        "per_step",
        "block_codes",
        "block_scales",
    ]
    shape: tuple[int, ...]
    operands: tuple["Weight", ...] = ()
    name: str = ""
    indices: tuple[int, ...] = ()
    factor: float = 1.0
    grid: BlockGrid | None = None

    @classmethod
    def stored(cls, name: str, shape: Sequence[int]) -> "Weight":
        return cls(op="load", shape=tuple(shape), name=name)

    @classmethod
    def concat(cls, parts: Sequence["Weight"], axis: int) -> "Weight":
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return cls(op="concat", shape=tuple(shape), operands=tuple(parts), indices=(axis,))

    def rows(self, start: int, stop: int) -> "Weight":
        return Weight(
            op="rows", shape=(stop - start, *self.shape[1:]), operands=(self,), indices=(start, stop)
        )

    def reshape(self, *shape: int) -> "Weight":
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(math.prod(self.shape) // known if size == -1 else size for size in shape)
        return self if shape == self.shape else Weight(op="reshape", shape=shape, operands=(self,))

    def transpose(self, *order: int) -> "Weight":
        if self.op == "transpose":
            return self.operands[0].transpose(*(self.indices[axis] for axis in order))
        if self.op == "scale":
            return self.operands[0].transpose(*order).scale(self.factor)
        if list(order) == sorted(order):
            return self
        shape = tuple(self.shape[axis] for axis in order)
        return Weight(op="transpose", shape=shape, operands=(self,), indices=order)

    def pad(self, axis: int, size: int) -> "Weight":
        """With zeros at the end of `axis`, up to `size`."""
        return Weight(op="pad", shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]), operands=(self,))

    def scale(self, factor: float) -> "Weight":
        return self if factor == 1 else Weight(op="scale", shape=self.shape, operands=(self,), factor=factor)

    def plus(self, other: "Weight") -> "Weight":
        return Weight(op="sum", shape=self.shape, operands=(self, other))

    def int8_steps(self) -> "Weight":
        """For each row of a matrix, the size of one int8 step."""
        return Weight(op="int8_steps", shape=self.shape[:1], operands=(self,))

    def in_steps(self, steps: "Weight") -> "Weight":
        return Weight(op="in_steps", shape=self.shape, operands=(self, steps))

    def in_blocks(self, grid: BlockGrid) -> tuple["Weight", "Weight"]:
        """The codes and the scales of a matrix whose rows are whole blocks."""
        rows, count = self.shape[0], self.shape[1] // grid.size
        codes, scales = {
            "unsigned": ((rows, count, grid.size * grid.bits // 8), (rows * count,)),
            "signed": ((rows, count, grid.size), (rows, count, 1)),
            "transposed": (self.shape[::-1], (count, rows)),
        }[grid.layout]
        return (
            Weight(op="block_codes", shape=codes, operands=(self,), grid=grid),
            Weight(op="block_scales", shape=scales, operands=(self,), grid=grid),
        )

    @property
    def rounding(self) -> "tuple[Weight, BlockGrid] | None":
        """The matrix and the grid, which a weight's codes and its scales have in common."""
        return (self.operands[0], self.grid) if self.grid else None

    def unrounded(self) -> "Weight":
        """The same expression, with fractions of an int8 step where this has whole steps."""
        operands = tuple(operand.unrounded() for operand in self.operands)
        return self.model_copy(
            update={"op": "per_step" if self.op == "in_steps" else self.op, "operands": operands}
        )

    @property
    def is_rearrangement(self) -> bool:
        """Whether each value is a zero or a multiple of one in the checkpoint, and can be traced back."""
        moves = ("load", "rows", "reshape", "transpose", "concat", "pad", "scale")
        return self.op in moves and all(operand.is_rearrangement for operand in self.operands)

    def loads(self) -> Iterator["Weight"]:
        """The checkpoint tensors that this is made from."""
        if self.op == "load":
            yield self
        for operand in self.operands:
            yield from operand.loads()


class ActivationGrids(Frozen):
    """The uint8 step and zero point before and after a quantized layer."""

    input: tuple[float, int]
    output: tuple[float, int]


def names_module(pattern: str, module: str) -> bool:
    """Whether a glob pattern names this module or one that contains it."""
    return fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*")


class GraphSpec(Frozen):
    """All that a template depends on.

    `size` is (width, height) in pixels. `keep_fp32` holds patterns of module names within the network.
    `residual_divisor` shrinks a VAE's residual stream. `weights` names the format of weights that are stored
    in blocks, and `block_bits` has the bits of each tensor that is. With `rounds_activations`, the products
    with those tensors may round their other factor to 8 bits. `for_ir` says that OpenVINO IR is made from it.
    """

    component: str
    role: Role
    class_name: str
    config: dict[str, Any]
    geometry: Geometry
    precision: str = "fp32"
    io_precision: str = "fp32"
    target: str = "cpu"
    opset: int = 17
    size: tuple[int, int] | None = None
    batch: int | None = None
    keep_fp32: tuple[str, ...] = ()
    residual_divisor: int = 1
    quantized: dict[str, ActivationGrids] = {}
    weights: str | None = None
    block_bits: dict[str, int] = {}
    rounds_activations: bool = False
    int64_inputs: bool = False
    for_ir: bool = False

    def in_floats(self) -> "GraphSpec":
        """The same graph with no weights in blocks."""
        return self.model_copy(update={"weights": None, "block_bits": {}, "rounds_activations": False})

    def keeps_in_fp32(self, module: str) -> bool:
        return any(names_module(pattern, module) for pattern in self.keep_fp32)


class Template(Frozen):
    """`model` is a ModelProto whose external initializers, the keys of `weights`, have no place yet.

    `config` is the network's config with every default spelled out, and `parameters` names all the network's
    tensors, also those that this graph has no use for. `unrounded_constants` has the fp32 bytes of the
    constants that `model` holds in fp16.
    """

    model: bytes
    weights: dict[str, Weight]
    config: dict[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    fused: dict[str, int]
    minimum_onnxruntime: str
    parameters: tuple[str, ...]
    unrounded_constants: dict[str, bytes]
    safeguards: tuple[str, ...] = ()
