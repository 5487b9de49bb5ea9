"""Sizes that are known only at run time, as expressions over named symbols."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    constrain_range,
    statically_known_true,
)
from torch.utils._sympy.functions import FloorDiv

# A number, or a sympy expression in the form that `simplified` gives. Equal sizes then compare equal.
Extent = Any


def _merge_divisions(dividend: Extent, divisor: Extent) -> Extent:
    offset, inner = dividend.as_coeff_Add()
    if isinstance(inner, FloorDiv):
        return FloorDiv(inner.args[0] + offset * inner.args[1], inner.args[1] * divisor)
    return FloorDiv(dividend, divisor)


@functools.lru_cache(4096)
def simplified(size: Extent) -> Extent:
    if isinstance(size, int):
        return size
    size = sympy.expand(size.replace(FloorDiv, _merge_divisions))
    return int(size) if size.is_Integer else size


def product(sizes: Sequence[Extent]) -> Extent:
    return simplified(math.prod(sizes))


@functools.lru_cache(4096)
def quotient(dividend: Extent, divisor: Extent) -> Extent:
    """Rounded down."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    exact = sympy.cancel(dividend / divisor)
    return simplified(exact if exact.as_numer_denom()[1] == 1 else FloorDiv(dividend, divisor))


class RunTimeSizes(ShapeEnv):
    """The symbols of one graph. They have no value, so none can be frozen into the graph.

    A module that branches on one raises GuardOnDataDependentSymNode, unless `branch` holds an answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.branch: bool | None = None
        # The sizes that inputs have. For the symbol in one that is a multiple, that size and its factor.
        self.given: set[Extent] = set()
        self.quotients: dict[Extent, tuple[Extent, int]] = {}
        self._symbols: dict[str, torch.SymInt] = {}
        self._names: dict[Extent, str] = {}
        self._planned: dict[Extent, Extent] = {}
        self._as_torch: dict[Extent, torch.SymInt] = {}

    def named(
        self, name: str, least: int = 1, most: int | None = None, multiple_of: int = 1, *, planned: int = 1
    ) -> torch.SymInt:
        """The size with this name, which the graph's inputs show.

        `planned` is what it comes to in the largest run that must fit a runtime's limits.
        """
        if name not in self._symbols:
            count = self.create_unbacked_symint()
            constrain_range(count, min=math.ceil(least / multiple_of), max=most and most // multiple_of)
            self._symbols[name] = size = count * multiple_of
            if multiple_of > 1:
                self._names[count.node.expr] = f"{name} / {multiple_of}"
                self.quotients[count.node.expr] = (size.node.expr, multiple_of)
            self._names[size.node.expr] = name
            self.given.add(size.node.expr)
            self._planned[count.node.expr] = sympy.Integer(math.ceil(planned / multiple_of))
        return self._symbols[name]

    def evaluate_sym_node(self, sym_node: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return super().evaluate_sym_node(sym_node, *arguments, **named)
        except GuardOnDataDependentSymNode:
            if self.branch is None or sym_node.pytype is not bool:
                raise
            return sympy.true if self.branch else sympy.false

    def as_torch(self, size: Extent) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._as_torch:
            self._as_torch[size] = self.create_symintnode(size, hint=None)  # type: ignore[assignment]
        return self._as_torch[size]

    def is_at_most(self, size: Extent, limit: Extent) -> bool:
        """Whether that is sure."""
        return size == limit or statically_known_true(self.as_torch(size) <= self.as_torch(limit))

    def largest(self, size: Extent) -> int | None:
        """None if the size has no limit."""
        upper = sympy.Integer(size) if isinstance(size, int) else self.bound_sympy(size).upper
        return int(upper) if isinstance(upper, sympy.Integer) else None

    def planned(self, size: Extent) -> int:
        """What the size comes to when each named one is as planned."""
        return size if isinstance(size, int) else int(size.xreplace(self._planned))

    def name_of(self, size: Extent) -> str:
        """Such as `latent_height * 8`. optimum splits such a name at its spaces, and evaluates it."""
        if size not in self._names:
            self._names[size] = self._spell(size)
        return self._names[size]

    def _spell(self, size: Extent) -> str:
        def term(part: Extent) -> str:
            return f"( {self.name_of(part)} )" if part.args else self.name_of(part)

        if isinstance(size, FloorDiv):
            return " / ".join(map(term, size.args))
        if isinstance(size, sympy.Add | sympy.Mul):
            terms = sorted(size.args, key=lambda part: (part.is_number, self.name_of(part)))
            return (" + " if size.is_Add else " * ").join(map(term, terms))
        return str(size.xreplace({symbol: sympy.Symbol(self._names[symbol]) for symbol in size.free_symbols}))
