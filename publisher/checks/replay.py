"""Records what diffusers asks of each network, and answers an artifact's pipeline from that record.

Nothing is rounded in a replay. So whatever the variant's precision, its tokenizers, scheduler, configs and
wiring must give each network the very inputs that diffusers gave it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from publisher.arrays import Array, Arrays
from publisher.checkpoint import Network
from publisher.checks.gate import relative_error
from publisher.errors import CheckError
from publisher.families.components import component_of
from publisher.families.slots import Role
from publisher.networks.kinds import kind_of
from publisher.precisions import FAULT_LIMIT

# For each component, every row of its calls: the inputs and outputs, under the graph's names.
Recording = dict[str, list[Arrays]]

_CAUSES = {
    "input_ids": "The tokenizer differs from the source's",
    "timestep": "The scheduler differs from the source's",
    "encoder_hidden_states": "The prompt is encoded in another way",
}


def _rows_of(arrays: Mapping[str, Array]) -> list[Arrays]:
    """The first array has the batch. One that has a single row serves them all."""
    return [
        {name: array.take([row], 0, mode="clip") for name, array in arrays.items()}
        for row in range(len(next(iter(arrays.values()))))
    ]


def record(modules: Mapping[str, Any], networks: Mapping[str, Network]) -> Recording:
    """The record of the calls that the networks' modules get from now on. It fills as a pipeline runs."""
    recording: Recording = {}

    def note(network: str, role: Role, /, **tensors: Any) -> None:
        arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        recording.setdefault(component_of(network, role), []).extend(_rows_of(arrays))

    for name, module in modules.items():
        kind_of(networks[name].class_name).stand_in.record(module, partial(note, name))
    return recording


class ReplayedGraph:
    """Gives each row of its inputs the outputs that were recorded for an equal row."""

    def __init__(self, component: str, recorded: list[Arrays]) -> None:
        self._component, self._recorded = component, recorded

    def _error(self, name: str, given: Any, row: int) -> float:
        recorded = self._recorded[row][name]
        if given.shape != recorded.shape:
            return np.inf
        if given.dtype.kind == "i":
            return float(np.mean(given != recorded))
        return relative_error(given, recorded)

    def _matching_row(self, inputs: Arrays) -> int:
        rows = range(len(self._recorded))
        errors = [{name: self._error(name, given, row) for name, given in inputs.items()} for row in rows]
        best = min(rows, key=lambda row: sum(min(error, 1) for error in errors[row].values()))
        if wrong := [name for name, error in errors[best].items() if not error <= FAULT_LIMIT]:
            name = next((name for name in _CAUSES if name in wrong), wrong[0])
            cause = _CAUSES.get(name, "The scheduler or a config differs from the source's")
            raise CheckError(f"{self._component} is given another {name} than in diffusers. {cause}.")
        return best

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        recorded = self._recorded[0] if self._recorded else {}
        if lacking := [name for name in inputs if name not in recorded]:
            raise CheckError(f"{self._component} is given {lacking[0]}, which diffusers never gives it.")
        # An input that has no axis for the batch was recorded as one row.
        batched = {
            name: each[None] if each.ndim < recorded[name].ndim else each for name, each in inputs.items()
        }
        rows = [self._recorded[self._matching_row(row)] for row in _rows_of(batched)]
        return {name: np.concatenate([row[name] for row in rows]) for name in recorded if name not in inputs}
