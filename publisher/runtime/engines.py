"""For the runtimes that compile a graph: an engine for each set of input shapes, kept in the cache.

Compiling takes up to many minutes. These runtimes are fastest on fixed shapes, and some take no others.
"""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from publisher import events
from publisher.arrays import Arrays
from publisher.artifact.manifest import Port
from publisher.cache import cache_area, entry_lock, key_of
from publisher.cache_entries import trim
from publisher.runtime.graphs import Graph

Shapes = Mapping[str, tuple[int, ...]]


def free_sizes(ports: Sequence[Port], shapes: Shapes) -> dict[str, int]:
    """The size that each named dimension has. Someone else's graph may give one name to several."""
    sizes: dict[str, set[int]] = {}
    for port in ports:
        for name, size in zip(port.shape, shapes[port.name], strict=False):
            if isinstance(name, str):
                sizes.setdefault(name, set()).add(size)
    return {name: each.pop() for name, each in sizes.items() if len(each) == 1}


@contextmanager
def _engine_folder(key: str) -> Iterator[Path | None]:
    """The folder for one engine, or None if the cache is read-only.

    Runtimes write straight to their files. So what an interrupted or failed use leaves is not used again.
    """
    with ExitStack() as stack:
        try:
            entry = cache_area("engines") / key
            stack.enter_context(entry_lock(entry))
            folder, whole = entry / "compiled", entry / "whole"
            if not whole.exists():
                shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            whole.unlink(missing_ok=True)
        except OSError:
            folder = None
        yield folder
        if folder is None:
            return
        with suppress(OSError):
            whole.touch()
    trim()


class CompiledGraph:
    """Opens its graph again whenever the inputs have other shapes. `opened` is the one in use.

    `key` must cover the weights and the runtime. Runtimes themselves tell engines apart by the graph alone,
    which all fine-tunes of a model share.
    """

    def __init__(self, name: str, key: str, open_for: Callable[[Shapes, Path | None], Graph]) -> None:
        self.opened: Graph | None = None
        self._name, self._key, self._open_for = name, key, open_for
        self._shapes: Shapes = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        shapes = {name: array.shape for name, array in inputs.items()}
        with self._lock:
            if self.opened is not None and shapes == self._shapes:
                return self.opened(inputs)
            # A device seldom has room for two.
            self.opened = None
            with events.step(f"Preparing {self._name}"), _engine_folder(key_of(self._key, shapes)) as folder:
                opened = self._open_for(shapes, folder)
                # Some compile only now.
                outputs = opened(inputs)
            self.opened, self._shapes = opened, shapes
            return outputs
