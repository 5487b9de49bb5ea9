"""Runs a graph of any format in consecutive slices, so that only one slice's weights are in memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from publisher.arrays import Arrays
from publisher.runtime.graphs import Graph
from publisher.runtime.sessions import ProviderError

# Of weights, each counted as fp32, to which a CPU widens them.
SLICE_BYTES = 2**29
# A smaller share of a slice is a bias or a norm's scale, which stays with its layer to be fused.
_LEAST_SHARE = 1e-4


class Operation(NamedTuple):
    """A node, or a constant of `elements` numbers. `reads_shape` says that it uses only its input's shape."""

    name: str
    reads: Sequence[str]
    writes: Sequence[str]
    elements: int = 0
    reads_shape: bool = False


@dataclass
class Slice:
    """`positions` are those of its operations, in order. `modules` names its first and last, for messages."""

    positions: list[int] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    modules: str = ""


class RunError(ProviderError):
    """A graph that loads does not run. `case` is the position of the inputs that it failed on."""

    def __init__(self, message: str, case: int) -> None:
        super().__init__(message)
        self.case = case


def elements_for_codes(size: int) -> int:
    """The fp32 numbers that this many bytes of codes count as. A kernel copies codes, and widens none."""
    return size // 2


def _repeated(operations: Sequence[Operation], outputs: Collection[str]) -> dict[str, int]:
    """The values that follow from constants and shapes alone, with the position of what makes each.

    Each slice makes these for itself. As its inputs they would hide sizes and weights from the optimizer.
    """
    makers: dict[str, int] = {}
    for position, operation in enumerate(operations):
        is_known = operation.reads_shape or all(name in makers for name in operation.reads)
        if is_known and not any(name in outputs for name in operation.writes):
            makers |= dict.fromkeys(operation.writes, position)
    return makers


def _group(operations: Sequence[Operation], outputs: Collection[str]) -> list[set[int]]:
    """The positions of each slice's operations."""
    makers = _repeated(operations, outputs)

    def needed(position: int, held: Collection[int]) -> tuple[set[int], int]:
        found, pending = {position}, [position]
        while pending:
            for name in operations[pending.pop()].reads:
                maker = makers.get(name)
                if maker is not None and maker not in held and maker not in found:
                    found.add(maker)
                    pending.append(maker)
        return found, 4 * sum(operations[each].elements for each in found)

    groups: list[set[int]] = [set()]
    size, repeated = 0, set(makers.values())
    for position in range(len(operations)):
        if position in repeated:
            continue
        found, more = needed(position, groups[-1])
        if size and more > SLICE_BYTES * _LEAST_SHARE and size + more > SLICE_BYTES:
            groups.append(set())
            size = 0
            found, more = needed(position, ())
        groups[-1] |= found
        size += more
    return groups


def _modules(operations: Sequence[Operation]) -> str:
    """Nodes are named `module.path/OpType`. Those that make only sizes may belong to an earlier module."""
    modules = [module for each in operations if (module := each.name.rpartition("/")[0])]
    return " to ".join(dict.fromkeys(modules[:1] + modules[-1:])) or "unnamed nodes"


def cut(operations: Sequence[Operation], outputs: Collection[str]) -> list[Slice]:
    """Slices of at most SLICE_BYTES of weights, or of one layer that has more, in the operations' order."""
    slices: list[Slice] = []
    wanted, repeated = set(outputs), set(_repeated(operations, outputs).values())
    for group in reversed(_group(operations, outputs)):
        positions = sorted(group)
        own = [operations[position] for position in positions if position not in repeated]
        written = {name for position in positions for name in operations[position].writes}
        read = dict.fromkeys(name for position in positions for name in operations[position].reads)
        inputs = [name for name in read if name not in written]
        if given := [name for each in own for name in each.writes if name in wanted]:
            slices.insert(0, Slice(positions, inputs, given, _modules(own)))
            wanted.update(inputs)
    return slices


class SlicedGraph:
    """A graph that opens each slice, runs it and closes it. One that is a single slice stays open, whole.

    Inputs are converted to `input_types`. `open_slice` is also given the slice's first inputs.
    """

    def __init__(
        self,
        slices: Sequence[Slice],
        input_types: Mapping[str, np.dtype[Any]],
        outputs: Sequence[str],
        open_slice: Callable[[Slice, Arrays], Graph],
        open_whole: Callable[[], Graph],
    ) -> None:
        self.slices = slices
        self._input_types, self._outputs = input_types, outputs
        self._open_slice, self._open_whole = open_slice, open_whole
        self._last_read = {name: at for at, each in enumerate(slices) for name in each.inputs}
        self._last_read |= dict.fromkeys(outputs, len(slices))

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        return self.run_all([inputs])[0]

    def run_all(self, cases: Sequence[Mapping[str, NDArray[Any]]]) -> list[Arrays]:
        """The outputs for each set of inputs. A slice is opened once for all of them."""
        known = [
            {name: array.astype(self._input_types[name]) for name, array in inputs.items()}
            for inputs in cases
        ]
        if len(self.slices) <= 1:
            # OpenVINO may give an output under the name of a value inside the graph too.
            known = _run_each(self._whole, known, "")
        for at, each in enumerate(self.slices if len(self.slices) > 1 else ()):
            for values, results in zip(known, self._run_slice(each, known), strict=True):
                values.update(results)
                for name in each.inputs:
                    if self._last_read[name] == at:
                        del values[name]
        return [{name: values[name] for name in self._outputs} for values in known]

    @cached_property
    def _whole(self) -> Graph:
        return self._open_whole()

    def _run_slice(self, part: Slice, known: Sequence[Arrays]) -> list[Arrays]:
        where = f"in its slice of {part.modules}: "
        try:
            cases = [{name: values[name] for name in part.inputs} for values in known]
        except KeyError as error:
            raise RunError(f"{where}it is not given {error}.", 0) from None
        try:
            graph = self._open_slice(part, cases[0])
        except ProviderError as error:
            raise ProviderError(f"{where}{error}") from error
        return _run_each(graph, cases, where)


def _run_each(graph: Graph, cases: Sequence[Arrays], where: str) -> list[Arrays]:
    results: list[Arrays] = []
    try:
        for inputs in cases:
            results.append(graph(inputs))
    except ProviderError as error:
        raise RunError(f"{where}{error.__cause__ or error}", len(results)) from error
    return results
