"""A graph behind its declared signature: any batch and any float type in, whatever the graph has fixed."""

import ctypes
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from publisher import events
from publisher.arrays import Arrays
from publisher.artifact.manifest import Port
from publisher.errors import PublisherError
from publisher.runtime.graphs import Graph


def _return_free_memory() -> None:
    """glibc would keep the gigabytes of a closed graph's packed weights, beside those of the next graph."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class GraphRunner:
    """Opens its graph on first use, so that text to image never loads the VAE's encoder.

    `size` is the variant's fixed (width, height), for messages. `seconds` has the duration of each run.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Port],
        open_graph: Callable[[], Graph],
        size: tuple[int, int] | None = None,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.seconds: list[float] = []
        self.load_seconds = 0.0
        self._open_graph = open_graph
        self._size = size
        self._has_cut_fractions = False

    @cached_property
    def graph(self) -> Graph:
        started = time.perf_counter()
        graph = self._open_graph()
        self.load_seconds = time.perf_counter() - started
        return graph

    def close(self) -> None:
        """Free the graph's memory. A later call opens it again."""
        if self.__dict__.pop("graph", None) is not None:
            _return_free_memory()

    def __call__(self, given: Mapping[str, NDArray[Any]]) -> Arrays:
        """An input with a single row, such as the timestep, serves every row of the batch.

        Where its port has no axis for the batch, the graph is given that row alone.
        """
        for port in self.inputs:
            self._check(port, given)
        count = len(given[self.inputs[0].name])
        fixed = self.inputs[0].shape[0]
        rows = fixed if isinstance(fixed, int) else count
        parts = [
            self._run({port.name: _rows(port, given[port.name], start, rows) for port in self.inputs})
            for start in range(0, count, rows)
        ]
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}

    def _check(self, port: Port, given: Mapping[str, NDArray[Any]]) -> None:
        if port.name not in given:
            raise PublisherError(
                f"The {self.name} graph needs `{port.name}`, which this pipeline does not give."
            )
        if port.is_whole_timestep and not self._has_cut_fractions and (given[port.name] % 1).any():
            self._has_cut_fractions = True
            events.notice(
                f"The {self.name} graph takes whole timesteps, so this scheduler's lose their fractions and "
                "the picture changes a little. The ddim scheduler has whole ones."
            )
        shape = given[port.name].shape
        # The batch is cut to fit, so its size is not compared.
        shape, start = (shape[1:], 0) if len(shape) > len(port.shape) else (shape, 1)
        if any(
            isinstance(side, int) and side != actual
            for side, actual in zip(port.shape[start:], shape[start:], strict=False)
        ):
            fixed = (
                " This variant makes only pictures of width={}, height={}.".format(*self._size)
                if self._size
                else ""
            )
            raise PublisherError(
                f"The {self.name} graph takes `{port.name}` as {list(port.shape)}, not {list(shape)}.{fixed}"
            )

    def _run(self, inputs: Arrays) -> Arrays:
        graph = self.graph
        started = time.perf_counter()
        outputs = graph(inputs)
        self.seconds.append(time.perf_counter() - started)
        return outputs


def _rows(port: Port, array: NDArray[Any], start: int, count: int) -> NDArray[Any]:
    """`count` rows from `start`, in the port's type. The last row repeats where they run out."""
    if array.ndim > len(port.shape):
        return np.asarray(array[0], port.dtype)
    wanted = port.shape[0] if isinstance(port.shape[0], int) else min(count, len(array))
    return array.take(range(start, start + wanted), axis=0, mode="clip").astype(port.dtype, copy=False)
