"""The graph that is being traced: which module is running, the type that it computes in, and its sizes."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from torch.utils._sympy.functions import FloorDiv

from publisher.errors import BuildError
from publisher.graph.emitter import (
    BOOL,
    FLOAT_TYPES,
    FP16,
    FP32,
    INT64,
    MICROSOFT,
    NARROW_FLOATS,
    Dim,
    Emitter,
    Size,
    dtype_of,
    sizes_of,
)
from publisher.graph.tracing.operand import CHANNELS_FIRST, CHANNELS_LAST, Operand, UnsupportedError
from publisher.graph.tracing.sizes import Extent, RunTimeSizes, simplified
from publisher.precisions import PRECISIONS
from publisher.targets.providers import TARGETS
from publisher.template import GraphSpec, Weight, names_module

_FP16_RANGE = np.finfo(np.float16)
_SIZE_OPERATORS = {sympy.Add: "Add", sympy.Mul: "Mul", FloorDiv: "Div"}


def _needs_fp32(operand: object) -> bool:
    if isinstance(operand, Operand) and not operand.is_constant:
        return operand.dtype not in (*NARROW_FLOATS, BOOL)
    numbers = operand.source if isinstance(operand, Operand) else operand
    peak = float(np.abs(np.asarray(numbers, np.float64)).max(initial=0))
    return peak != 0 and not float(_FP16_RANGE.smallest_normal) <= peak <= float(_FP16_RANGE.max)


class Tracer(Emitter):
    """`names` has the name of each parameter in a checkpoint.

    Before the trace, a network may change these attributes:

    - `weights`, the expression for each parameter.
    - `image_order`, the order of the axes in which convolutions take their images.
    - `branches`: for a class of module, which way it goes where it branches on a size that is known only at
      run time. That way must be right for every size.
    - `upsampling_groups`: see `UpsamplingReorderingPass`. With 0 the pass does not run.
    - `guided_input`: the only input in which the halves of a guided batch differ; see `GuidanceSharingPass`.
    - `has_large_activations`: whether its layer norms may get numbers whose squares pass the end of fp16.
    - `first_onnxruntime`, where the graph needs a later one than its operators do.
    - `safeguards`, sentences for the card.
    """

    def __init__(self, spec: GraphSpec, module: Any, names: Mapping[Any, str]) -> None:
        imports = {"": spec.opset, MICROSOFT: 1}
        super().__init__(ir.Graph([], [], nodes=[], name=spec.role, opset_imports=imports))
        self.spec, self.module = spec, module
        self.target = TARGETS[spec.target]
        self.fused = self.target.fused_at(spec.opset)
        self.sizes = RunTimeSizes()
        self.weights = {parameter: Weight.stored(name, parameter.shape) for parameter, name in names.items()}
        self.image_order = CHANNELS_LAST if "NhwcConv" in self.fused else CHANNELS_FIRST
        self.branches: dict[str, bool] = {}
        self.upsampling_groups = 0
        self.guided_input: str | None = None
        self.has_large_activations = False
        self.first_onnxruntime = self.target.first_onnxruntime
        self.safeguards: set[str] = set()
        self.scopes: dict[Any, str] = {child: name for name, child in module.named_modules()}
        self._kept = self._modules_kept_in_fp32()
        self._stored_in_fp16: set[str] = set()
        self._origins: dict[Extent, Dim] = {}
        self._expressions: dict[str, Extent] = {}

    def _modules_kept_in_fp32(self) -> set[str]:
        kept = set()
        for pattern in self.spec.keep_fp32:
            matches = {name for name in self.scopes.values() if names_module(pattern, name)}
            if not matches:
                top = ", ".join(name for name in self.scopes.values() if name and "." not in name)
                raise BuildError(
                    f"keep_fp32: {self.spec.component} has no module {pattern!r}. "
                    f"Its modules start with: {top}."
                )
            kept |= matches
        return kept

    def enter(self, module: Any) -> None:
        """Take the operations that follow for this module's own."""
        self.module, self.scope = module, self.scopes[module]
        self.sizes.branch = self.branches.get(type(module).__name__)

    def compute_in_fp32(self, *modules: Any) -> None:
        """Widen the modules' arithmetic. Their matrices stay in fp16, and runtimes widen them on loading."""
        names = {self.scopes[child] for module in modules for child in module.modules()}
        self._stored_in_fp16 |= names - self._kept
        self._kept |= names

    @property
    def dtype(self) -> ir.DataType:
        """The type in which the current module multiplies by its weights."""
        return FP32 if self.scope in self._kept else FLOAT_TYPES[PRECISIONS[self.spec.precision].arithmetic]

    def promoted(self, *operands: Operand | float) -> ir.DataType:
        """The type in which to combine these. What left fp16 for its range is never forced back into it."""
        types = [each.dtype for each in operands if isinstance(each, Operand)]
        if any(isinstance(each, float) for each in operands) or any(
            each.is_floating_point() for each in types
        ):
            return FP32 if any(map(_needs_fp32, operands)) else self.dtype
        return max((each for each in types if each != BOOL), key=lambda each: each.itemsize, default=INT64)

    def weight(self, weight: Weight, dtype: ir.DataType) -> ir.Value:
        if self.scope in self._stored_in_fp16 and len(weight.shape) > 1:
            narrow = super().weight(weight, FP16)
            return self.op("Cast", narrow, to=int(dtype), dtype=dtype, shape=weight.shape)
        return super().weight(weight, dtype)

    def value(
        self, operand: Operand, dtype: ir.DataType | None = None, order: Sequence[int] | None = None
    ) -> ir.Value:
        """The operand in the graph, with this type and its axes in this order. By default, the module's."""
        source, dtype = operand.source, dtype or operand.dtype
        moves = [operand.order.index(axis) for axis in order or range(operand.rank)]
        if isinstance(source, ir.Value):
            return self.transpose(self.cast(source, dtype), *moves)
        if isinstance(source, Weight):
            return self.weight(source.transpose(*moves), dtype)
        return self.numbers(source.transpose(moves), dtype)

    def result(self, value: ir.Value, shape: Sequence[Extent], order: Sequence[int] | None = None) -> Operand:
        """An operation's result. `shape` is in the module's order, and `order` is that of `value`."""
        shape, order = tuple(map(simplified, shape)), tuple(order or range(len(shape)))
        stored = [shape[axis] for axis in order]
        for axis, size in enumerate(stored):
            # An input gives only its own symbols, so that one more input changes no other node.
            if (
                not isinstance(size, int)
                and size not in self._origins
                and (value.producer() or size in self.sizes.given)
            ):
                self._origins[size] = Dim(self.sizes.name_of(size), value, axis)
        self.set_shape(value, self.dims(stored))
        return Operand(value, dtype_of(value), shape, order)

    def operand(self, value: ir.Value, order: Sequence[int]) -> Operand:
        """An earlier result again, whose axes are in this order."""
        stored = [size if isinstance(size, int) else self._expressions[size.name] for size in sizes_of(value)]
        return self.result(value, [stored[order.index(axis)] for axis in range(len(order))], order)

    def dims(self, shape: Sequence[Extent]) -> tuple[Size, ...]:
        """The sizes as the emitter takes them. Each is read from the first value that had it, if any did."""

        def dim(size: Extent) -> Size:
            if isinstance(size, int):
                return size
            self._expressions[self.sizes.name_of(size)] = size
            return self._origins.get(size) or Dim(self.sizes.name_of(size))

        return tuple(dim(simplified(size)) for size in shape)

    def size_vector(self, size: Size) -> ir.Value:
        if isinstance(size, int) or size.value is not None:
            return super().size_vector(size)
        expression = self._expressions[size.name]
        terms, operator = expression.args, _SIZE_OPERATORS.get(type(expression))
        if expression in self.sizes.quotients:
            terms, operator = self.sizes.quotients[expression], "Div"
        if expression.is_Pow and terms[1].is_Integer and terms[1] > 0:
            terms, operator = terms[:1] * int(terms[1]), "Mul"
        # ONNX's Div rounds a negative quotient up.
        if operator is None or (operator == "Div" and not self.sizes.is_at_most(0, terms[0])):
            raise UnsupportedError(f"the size {size.name}")
        vectors = map(self.size_vector, self.dims(terms))
        return reduce(lambda first, second: self.op(operator, first, second), vectors)
