"""Operations that compute each number of their result from the numbers in the same place."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from publisher.graph.emitter import BF16, BOOL, FP32, INT32
from publisher.graph.ops.views import with_rank
from publisher.graph.tracing.operand import Operand, UnsupportedError
from publisher.graph.tracing.sizes import Extent
from publisher.graph.tracing.tracer import Tracer

Term = Operand | float
_BF16_WHERE_OPSET = 16


def broadcast(tracer: Tracer, shapes: Sequence[Sequence[Extent]]) -> tuple[Extent, ...]:
    """The shape that shapes of one rank broadcast to."""
    result = []
    for sizes in zip(*shapes, strict=True):
        others = list(dict.fromkeys(size for size in sizes if size != 1))
        if len(others) > 1:
            names = " and ".join(map(str, tracer.dims(others)))
            raise UnsupportedError(f"the sizes {names} together, as if they were equal")
        result.append(others[0] if others else 1)
    return tuple(result)


def _value(tracer: Tracer, term: Term, dtype: ir.DataType, order: Sequence[int] | None = None) -> ir.Value:
    if isinstance(term, Operand):
        return tracer.value(term, dtype, order if term.rank else None)
    return tracer.numbers(np.array(term), dtype)


def _combine(
    tracer: Tracer,
    operator: str,
    terms: Sequence[Term],
    types: Sequence[ir.DataType],
    gives: ir.DataType,
) -> Operand:
    """One node over broadcast terms, each of which is first given its entry of `types`."""
    rank = max(term.rank for term in terms if isinstance(term, Operand))
    terms = [
        with_rank(tracer, term, rank) if isinstance(term, Operand) and term.rank else term for term in terms
    ]
    tensors = [term for term in terms if isinstance(term, Operand) and term.rank == rank]
    shape = broadcast(tracer, [tensor.shape for tensor in tensors])
    # A term of full size decides the order, so that at most the others are transposed.
    orders = [tensor.order for tensor in tensors if tensor.shape == shape and tensor.is_activation]
    usual = tracer.image_order if rank == len(tracer.image_order) else tuple(range(rank))
    order = usual if usual in orders else next(iter(orders), tuple(range(rank)))

    values = (_value(tracer, term, dtype, order) for term, dtype in zip(terms, types, strict=True))
    return tracer.result(tracer.op(operator, *values, dtype=gives), shape, order)


def _as_term(tracer: Tracer, term: object, beside: object) -> Term:
    """A size known only at run time becomes a tensor. As any number, it does not widen an int32 beside it."""
    if isinstance(term, Operand | int | float):
        return term
    size = tracer.op("Squeeze", tracer.shape_tensor(tracer.dims([term])))
    return tracer.result(tracer.cast(size, INT32) if getattr(beside, "dtype", None) == INT32 else size, ())


def _arithmetic(tracer: Tracer, operator: str, first: Term, second: Term) -> Operand:
    terms = [_as_term(tracer, first, second), _as_term(tracer, second, first)]
    if all(isinstance(term, Operand) and term.dtype == BOOL for term in terms):
        raise UnsupportedError("arithmetic on truth values")
    # torch divides integers as floats.
    dtype = tracer.promoted(*terms, *([1.0] if operator == "Div" else []))
    return _combine(tracer, operator, terms, [dtype, dtype], dtype)


def _is_neutral(x: Operand, other: object, neutral: int) -> bool:
    return x.dtype.is_floating_point() and isinstance(other, int | float) and other == neutral


def add(tracer: Tracer, x: Operand, other: Term) -> Operand:
    return x if _is_neutral(x, other, 0) else _arithmetic(tracer, "Add", x, other)


def subtract(tracer: Tracer, x: Operand, other: Term) -> Operand:
    return _arithmetic(tracer, "Sub", x, other)


def subtract_from(tracer: Tracer, x: Operand, other: Term) -> Operand:
    return _arithmetic(tracer, "Sub", other, x)


def multiply(tracer: Tracer, x: Operand, other: Term) -> Operand:
    return x if _is_neutral(x, other, 1) else _arithmetic(tracer, "Mul", x, other)


def divide(tracer: Tracer, x: Operand, other: Term) -> Operand:
    return x if _is_neutral(x, other, 1) else _arithmetic(tracer, "Div", x, other)


def negate(tracer: Tracer, x: Operand) -> Operand:
    return multiply(tracer, x, -1)


def power(tracer: Tracer, x: Operand, exponent: float) -> Operand:
    return _arithmetic(tracer, "Pow", x, exponent)


def comparison(operator: str) -> Callable[[Tracer, Operand, Term], Operand]:
    def compare(tracer: Tracer, x: Operand, other: Term) -> Operand:
        terms = [x, _as_term(tracer, other, x)]
        return _combine(tracer, operator, terms, [tracer.promoted(*terms)] * 2, BOOL)

    return compare


def where(tracer: Tracer, condition: Operand, self: Term, other: Term) -> Operand:
    dtype = tracer.promoted(self, other)
    dtype = FP32 if dtype == BF16 and tracer.opset < _BF16_WHERE_OPSET else dtype
    if all(isinstance(term, Operand) and term.dtype == BOOL for term in (self, other)):
        raise UnsupportedError("a choice between truth values")
    return _combine(tracer, "Where", [condition, self, other], [BOOL, dtype, dtype], dtype)


def masked_fill(tracer: Tracer, x: Operand, mask: Operand, value: Term) -> Operand:
    if not x.dtype.is_floating_point():
        raise UnsupportedError("a mask to fill integers")
    return where(tracer, mask, value, x)


def unary(operator: str, **attributes: object) -> Callable[[Tracer, Operand], Operand]:
    def apply(tracer: Tracer, x: Operand) -> Operand:
        value = tracer.value(x, tracer.promoted(x, 1.0), x.order)
        return tracer.result(tracer.elementwise(operator, value, **attributes), x.shape, x.order)

    return apply


def reciprocal_root(tracer: Tracer, x: Operand) -> Operand:
    return unary("Reciprocal")(tracer, unary("Sqrt")(tracer, x))


def mish(tracer: Tracer, x: Operand) -> Operand:
    return multiply(tracer, x, unary("Tanh")(tracer, unary("Softplus")(tracer, x)))


def gelu(tracer: Tracer, x: Operand, approximate: str = "none") -> Operand:
    return unary("ms.Gelu" if approximate == "none" else "ms.FastGelu")(tracer, x)


def clamp(tracer: Tracer, x: Operand, min: Term | None = None, max: Term | None = None) -> Operand:
    ends = [None if end is None else _as_term(tracer, end, x) for end in (min, max)]
    dtype = tracer.promoted(x, *(end for end in ends if end is not None))
    values = (None if end is None else _value(tracer, end, dtype) for end in ends)
    return tracer.result(tracer.op("Clip", tracer.value(x, dtype, x.order), *values), x.shape, x.order)
