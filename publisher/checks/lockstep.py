"""Runs a network in torch on several inputs at once, so that all of them share one pass over its weights."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from publisher.arrays import Array, Arrays
from publisher.artifact.parallel import map_in_threads, stop_if_asked
from publisher.checkpoint import Network, StoredTensor
from publisher.families.slots import Role

# A smaller network stays in the system's file cache, and is quicker to run for each input in turn.
LEAST_VALUES = 10**9


class _Turns:
    """Each run has a thread, and holds `turn` while it computes. It gives that up when it needs a tensor,
    and goes on once all the others need one too.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor], runs: int) -> None:
        self.turn = threading.Condition()
        self._tensors, self._running = tensors, runs
        self._waiting = self._round = 0
        self._read: Arrays = {}

    def _release_if_all_wait(self) -> None:
        if self._waiting == self._running:
            self._waiting, self._round, self._read = 0, self._round + 1, {}
            self.turn.notify_all()

    def read(self, name: str) -> Array:
        stop_if_asked()
        asked_in = self._round
        self._waiting += 1
        self._release_if_all_wait()
        self.turn.wait_for(lambda: self._round > asked_in)
        if name not in self._read:
            self._read[name] = (self._tensors[name].map or self._tensors[name].read)()
        return self._read[name]

    def leave(self) -> None:
        self._running -= 1
        self._release_if_all_wait()


def run_together(network: Network, role: Role, cases: Sequence[Arrays]) -> list[Arrays]:
    """What `run_in_torch` gives for each set of inputs."""
    from publisher.checks.torch_runs import run_in_torch

    if len(cases) < 2 or sum(math.prod(each.shape) for each in network.tensors.values()) < LEAST_VALUES:
        return [run_in_torch(network, role, inputs) for inputs in cases]
    turns = _Turns(network.tensors, len(cases))
    shared = {
        name: StoredTensor(each.shape, partial(turns.read, name)) for name, each in network.tensors.items()
    }

    def run(inputs: Arrays) -> Arrays:
        with turns.turn:
            try:
                return run_in_torch(replace(network, tensors=shared), role, inputs)
            finally:
                turns.leave()

    return map_in_threads(run, cases, len(cases))
