"""The change that a LoRA, LoHa or LoKr makes to one weight, as a matrix with a row for each output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from publisher.arrays import Array
from publisher.checkpoint import StoredTensor

# Gives some rows of the change as a new array, so that the whole of it is never held in float64.
Rows = Callable[[slice | Array], Array]


def _read(tensor: StoredTensor) -> Array:
    return tensor.read().astype(np.float64)


class Update(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, int] | None:
        """The rows and columns of the change; None if its parts do not fit each other."""

    @property
    @abstractmethod
    def rank(self) -> int | None:
        """What alpha is divided by; None if no part has a low rank."""

    @abstractmethod
    def rows(self) -> Rows: ...

    @abstractmethod
    def is_zero(self) -> bool: ...


@dataclass(frozen=True)
class Whole(Update):
    tensor: StoredTensor

    @property
    def shape(self) -> tuple[int, int] | None:
        return (
            (self.tensor.shape[0], math.prod(self.tensor.shape[1:])) if len(self.tensor.shape) > 1 else None
        )

    @property
    def rank(self) -> None:
        return None

    def rows(self) -> Rows:
        matrix = _read(self.tensor).reshape(self.tensor.shape[0], -1)
        return lambda wanted: matrix[wanted].copy()

    def is_zero(self) -> bool:
        return not _read(self.tensor).any()


@dataclass(frozen=True)
class Product(Update):
    """`up @ down`. A convolution may keep its kernel in a `core` between them, which is Tucker's form.

    LoHa and LoKr store `up` transposed where there is a core.
    """

    up: StoredTensor
    down: StoredTensor
    core: StoredTensor | None = None
    up_is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int] | None:
        up, down = self.up.shape, self.down.shape
        if len(up) < 2 or len(down) < 2 or math.prod(up[2:]) != 1 or not down[0]:
            return None
        count, rank = up[1::-1] if self.up_is_transposed else up[:2]
        if self.core is None:
            return (count, math.prod(down[1:])) if rank == down[0] else None
        fits = self.core.shape[:2] == (rank, down[0]) and math.prod(down[2:]) == 1
        return (count, down[1] * math.prod(self.core.shape[2:])) if fits else None

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def rows(self) -> Rows:
        up, down = (_read(each).reshape(each.shape[0], -1) for each in (self.up, self.down))
        up = up.T if self.up_is_transposed else up
        if self.core is not None:
            down = np.einsum("ij...,jr->ir...", _read(self.core), down).reshape(up.shape[1], -1)
        return lambda wanted: up[wanted] @ down

    def is_zero(self) -> bool:
        return not all(_read(each).any() for each in (self.up, self.down, self.core) if each)


@dataclass(frozen=True)
class _Pair(Update):
    first: Update
    second: Update

    @property
    def rank(self) -> int | None:
        return self.second.rank or self.first.rank

    def is_zero(self) -> bool:
        return self.first.is_zero() or self.second.is_zero()


class Hadamard(_Pair):
    """LoHa: two low-rank matrices, multiplied element by element."""

    @property
    def shape(self) -> tuple[int, int] | None:
        return self.first.shape if self.first.shape == self.second.shape else None

    def rows(self) -> Rows:
        first, second = self.first.rows(), self.second.rows()
        return lambda wanted: first(wanted) * second(wanted)


class Kronecker(_Pair):
    """LoKr: a copy of the second matrix for each element of the first, times that element."""

    @property
    def shape(self) -> tuple[int, int] | None:
        first, second = self.first.shape, self.second.shape
        return (first[0] * second[0], first[1] * second[1]) if first and second else None

    def rows(self) -> Rows:
        first, second = (each.rows()(slice(None)) for each in (self.first, self.second))

        def some(wanted: slice | Array) -> Array:
            outer, inner = np.divmod(np.arange(len(first) * len(second))[wanted], len(second))
            return (first[outer, :, None] * second[inner, None, :]).reshape(len(outer), -1)

        return some


def update_of(parts: Mapping[str, StoredTensor]) -> Update:
    """From a module's tensors, by LyCORIS's names. Raises KeyError for one that is missing."""

    def factored(stem: str, core: str) -> Update:
        if stem in parts:
            return Whole(parts[stem])
        return Product(parts[f"{stem}_a"], parts[f"{stem}_b"], parts.get(core), core in parts)

    if any(name.startswith("hada_") for name in parts):
        return Hadamard(factored("hada_w1", "hada_t1"), factored("hada_w2", "hada_t2"))
    if any(name.startswith("lokr_") for name in parts):
        return Kronecker(factored("lokr_w1", "lokr_t1"), factored("lokr_w2", "lokr_t2"))
    return Product(parts["up"], parts["down"], parts.get("mid"))
