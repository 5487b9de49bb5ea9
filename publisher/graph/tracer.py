"""Runs a weightless module's own `forward` and records it as an ONNX graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir

from publisher.architectures import stored_parameters
from publisher.errors import BuildError
from publisher.graph.emitter import FP16, FP32, MICROSOFT, Dim, Emitter, Size, onnx_shape
from publisher.graph.traced import CHANNELS_FIRST, CHANNELS_LAST, Traced
from publisher.targets.providers import TARGETS
from publisher.template import GraphSpec, Weight, names_module

Layer = Callable[..., Any]


class Tracer(Emitter):
    """A module whose class is in `layers` emits nodes through that function; others run as written."""

    def __init__(self, spec: GraphSpec, module: Any, layers: Mapping[str, Layer]) -> None:
        imports = {"": spec.opset, MICROSOFT: 1}
        super().__init__(ir.Graph([], [], nodes=[], name=spec.component, opset_imports=imports))
        self.spec = spec
        self.target = TARGETS[spec.target]
        self.fused = self.target.fused_at(spec.opset)
        # The safety checker has one convolution, which is not worth a weights file for each layout.
        is_channels_last = "NhwcConv" in self.fused and spec.component != "safety_checker"
        self.image_order = CHANNELS_LAST if is_channels_last else CHANNELS_FIRST
        self.safeguards: set[str] = set()
        self.weights = {
            parameter: Weight.stored(name, parameter.shape)
            for name, parameter in stored_parameters(module).items()
        }
        self._names = {child: name for name, child in module.named_modules()}
        self._kept = self._modules_kept_in_fp32()
        self._stored_in_fp16: set[str] = set()
        for child in self._names:
            layer = layers.get(type(child).__name__)
            child.forward = partial(
                self._call, child, partial(layer, self, child) if layer else child.forward
            )

    def _modules_kept_in_fp32(self) -> set[str]:
        kept = set()
        for pattern in self.spec.keep_fp32:
            matches = {name for name in self._names.values() if names_module(pattern, name)}
            if not matches:
                top = ", ".join(name for name in self._names.values() if name and "." not in name)
                raise BuildError(
                    f"keep_fp32: {self.spec.component} has no module {pattern!r}. "
                    f"Its modules start with: {top}."
                )
            kept |= matches
        return kept

    def _call(self, module: Any, forward: Layer, /, *args: Any, **kwargs: Any) -> Any:
        with self.inside(module):
            try:
                return forward(*args, **kwargs)
            except (RuntimeError, TypeError, ValueError) as error:
                raise self.unsupported(f"{type(module).__name__} ({error})") from error

    @contextmanager
    def inside(self, module: Any) -> Iterator[None]:
        outer, self.scope = self.scope, self._names[module]
        yield
        self.scope = outer

    def compute_in_fp32(self, *modules: Any) -> None:
        """Their matrices and kernels are still stored in fp16; runtimes widen them once, on loading."""
        names = {self._names[child] for module in modules for child in module.modules()}
        self._stored_in_fp16 |= names - self._kept
        self._kept |= names

    def weight(self, weight: Weight, dtype: ir.DataType) -> ir.Value:
        if self.scope in self._stored_in_fp16 and len(weight.shape) > 1:
            return self.op(
                "Cast", super().weight(weight, FP16), to=int(dtype), dtype=dtype, shape=weight.shape
            )
        return super().weight(weight, dtype)

    def keeps_fp32(self, *modules: Any) -> bool:
        return any(self._names[module] in self._kept for module in modules)

    @property
    def dtype(self) -> ir.DataType:
        """The type in which the current module multiplies."""
        return FP16 if self.spec.precision == "fp16" and self.scope not in self._kept else FP32

    def promoted(self, *operands: Traced) -> ir.DataType:
        """Sums and norms never narrow: what left fp16 for its range must not be forced back into it."""
        return FP32 if any(operand.dtype == FP32 for operand in operands) else self.dtype

    def parameter(self, parameter: Any, dtype: ir.DataType) -> ir.Value:
        return self.weight(self.weights[parameter], dtype)

    def wrap(self, value: ir.Value, shape: Sequence[Size], order: Sequence[int] | None = None) -> Traced:
        """`shape` is in the module's order. New run-time sizes learn that they can be read from `value`."""
        order = tuple(order or range(len(shape)))
        value.shape = onnx_shape([shape[axis] for axis in order])
        sizes = tuple(
            Dim(size.name, value, order.index(axis), size.factor)
            if isinstance(size, Dim) and size.value is None
            else size
            for axis, size in enumerate(shape)
        )
        return Traced(self, value, sizes, order)

    def unsupported(self, what: str) -> BuildError:
        where = ".".join(filter(None, (self.spec.component, self.scope)))
        return BuildError(f"{where} uses {what}, which publisher cannot export.")
