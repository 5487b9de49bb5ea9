"""Rotary position embeddings for a trace: tables in fp32, and one operation that applies them.

The libraries compute these in float64 or with complex numbers, which GPU providers lack.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

# It has no kernel, because only the tracer ever meets it.
torch.library.define(
    "publisher::rotate", "(Tensor x, Tensor positions, Tensor cos, Tensor sin, bool interleaved) -> Tensor"
)
Tables = tuple[torch.Tensor, torch.Tensor]


def rotary_tables(ids: torch.Tensor, axes: Sequence[int], theta: float) -> Tables:
    """The cosine and the sine of each pair's angle. `ids` is [tokens, axes]."""
    positions = ids.float()
    angles = torch.cat(
        [
            positions[:, at : at + 1] * theta ** -(torch.arange(0, size, 2) / size)
            for at, size in enumerate(axes)
        ],
        dim=1,
    )
    return angles.cos(), angles.sin()


def rotated(x: torch.Tensor, tables: Tables, rows: torch.Tensor | None = None, *, interleaved: bool) -> Any:
    """`x` is [batch, length, heads, head size]. `rows` has each token's table row; by default its place."""
    rows = torch.arange(x.shape[1]).expand(*x.shape[:2]) if rows is None else rows
    return torch.ops.publisher.rotate(x, rows, *tables, interleaved)


def with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A private copy of a library's function, which finds these names in place of its module's own."""
    return FunctionType(
        function.__code__,
        function.__globals__ | names,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
