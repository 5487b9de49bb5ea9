"""Reads each tensor of a checkpoint once, however many initializers are made from it."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from publisher.checkpoint import StoredTensor
from publisher.template import Weight


class _Shared:
    """Held from its first use to its last. A template puts those next to each other."""

    def __init__(self, tensor: StoredTensor, uses: int) -> None:
        self._tensor, self._uses = tensor, uses
        self._array: NDArray[Any] | None = None
        self._lock = threading.Lock()

    def read(self) -> NDArray[Any]:
        with self._lock:
            array = self._tensor.read() if self._array is None else self._array
            array.flags.writeable = False
            self._uses -= 1
            self._array = array if self._uses > 0 else None
            return array


def read_once(weights: Iterable[Weight], tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors for one evaluation of each of `weights`."""
    uses = Counter(load.name for weight in weights for load in weight.loads())
    return {
        name: StoredTensor(tensors[name].shape, _Shared(tensors[name], count).read)
        if count > 1
        else tensors[name]
        for name, count in uses.items()
    }
