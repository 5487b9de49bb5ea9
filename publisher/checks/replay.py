"""Records what diffusers asks of each network, and answers an artifact's pipeline from that record.

Nothing is rounded in a replay. So whatever the variant's precision, its tokenizers, scheduler, configs and
wiring must give each network the very inputs that diffusers gave it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from publisher.arrays import Arrays
from publisher.checkpoint import Network
from publisher.checks.gate import relative_error
from publisher.errors import CheckError
from publisher.families.components import component_of
from publisher.families.slots import Role
from publisher.networks.kinds import kind_of
from publisher.precisions import FAULT_LIMIT

# For each component, the inputs and outputs of all its calls, under the graph's names and one row after
# another.
Recording = dict[str, Arrays]

_CAUSES = {
    "input_ids": "The tokenizer differs from the source's",
    "timestep": "The scheduler differs from the source's",
    "encoder_hidden_states": "The prompt is encoded in another way",
}


def record(modules: Mapping[str, Any], networks: Mapping[str, Network]) -> Recording:
    """The record of the calls that the networks' modules get from now on. It fills as a pipeline runs."""
    recording: Recording = {}

    def note(network: str, role: Role, /, **tensors: Any) -> None:
        rows = len(next(iter(tensors.values())))
        arrays = recording.setdefault(component_of(network, role), {})
        for name, tensor in tensors.items():
            array = tensor.numpy(force=True)
            array = np.broadcast_to(array, (rows, *array.shape[1:]))
            arrays[name] = np.concatenate([arrays[name], array]) if name in arrays else array.copy()

    for name, module in modules.items():
        kind_of(networks[name].class_name).stand_in.record(module, partial(note, name))
    return recording


class ReplayedGraph:
    """Gives each row of its inputs the outputs that were recorded for an equal row."""

    def __init__(self, component: str, recorded: Arrays) -> None:
        self._component, self._recorded = component, recorded

    def _error(self, name: str, given: Any, row: int) -> float:
        recorded = self._recorded[name][[row]]
        if given.shape != recorded.shape:
            return np.inf
        if given.dtype.kind == "i":
            return float(np.mean(given != recorded))
        return relative_error(given, recorded)

    def _matching_row(self, inputs: Arrays) -> int:
        rows = range(len(self._recorded[next(iter(inputs))]))
        errors = [{name: self._error(name, given, row) for name, given in inputs.items()} for row in rows]
        best = min(rows, key=lambda row: sum(min(error, 1) for error in errors[row].values()))
        if wrong := [name for name, error in errors[best].items() if not error <= FAULT_LIMIT]:
            name = next((name for name in _CAUSES if name in wrong), wrong[0])
            cause = _CAUSES.get(name, "The scheduler or a config differs from the source's")
            raise CheckError(f"{self._component} is given another {name} than in diffusers. {cause}.")
        return best

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        if lacking := [name for name in inputs if name not in self._recorded]:
            raise CheckError(f"{self._component} is given {lacking[0]}, which diffusers never gives it.")
        count = len(next(iter(inputs.values())))
        rows = [
            self._matching_row({name: array.take([row], 0, mode="clip") for name, array in inputs.items()})
            for row in range(count)
        ]
        return {name: array[rows] for name, array in self._recorded.items() if name not in inputs}
