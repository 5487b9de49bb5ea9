"""Records what diffusers asks of each network, and answers an artifact's pipeline from that record.

Nothing is rounded in a replay. So whatever the variant's precision, its tokenizers, scheduler, configs and
wiring must give each network the very inputs that diffusers gave it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from publisher.checks.gate import FAULT_LIMIT, relative_error
from publisher.checks.probes import Arrays
from publisher.errors import CheckError
from publisher.families.components import TOKENIZER_OF

# For each component, the inputs and outputs of all its calls, under the graph's names and one row after
# another.
Recording = dict[str, Arrays]

_CAUSES = {
    "input_ids": "The tokenizer differs from the source's",
    "timestep": "The scheduler differs from the source's",
    "encoder_hidden_states": "The prompt is encoded in another way",
}


def record(pipeline: Any) -> Recording:
    """The record of the pipeline's calls from now on, which fills as it runs."""
    recording: Recording = {}

    def note(component: str, **tensors: Any) -> None:
        rows = len(next(iter(tensors.values())))
        arrays = recording.setdefault(component, {})
        for name, tensor in tensors.items():
            array = tensor.numpy(force=True)
            array = np.broadcast_to(array, (rows, *array.shape[1:]))
            arrays[name] = np.concatenate([arrays[name], array]) if name in arrays else array.copy()

    def after(method: Callable[..., Any], noting: Callable[..., None]) -> Callable[..., Any]:
        def noted(*arguments: Any, **named: Any) -> Any:
            result = method(*arguments, **named)
            noting(result, *arguments, **named)
            return result

        return noted

    def text_encoder(name: str) -> Callable[..., None]:
        def noting(result: Any, input_ids: torch.Tensor, **others: Any) -> None:
            outputs = dict(result)
            states = {
                f"hidden_states.{at}": state for at, state in enumerate(outputs.pop("hidden_states", ()))
            }
            note(name, input_ids=input_ids, **outputs, **states)

        return noting

    def unet(result: Any, sample: torch.Tensor, timestep: Any, **named: Any) -> None:
        conditions = {
            name: named[name]
            for name in ("encoder_hidden_states", "timestep_cond")
            if named.get(name) is not None
        }
        conditions |= named.get("added_cond_kwargs") or {}
        note("unet", sample=sample, timestep=timestep.reshape(-1).float(), **conditions, out_sample=result[0])

    def encode(result: Any, image: torch.Tensor, **others: Any) -> None:
        note("vae_encoder", sample=image, latent_parameters=result[0].parameters)

    def decode(result: Any, latents: torch.Tensor, **others: Any) -> None:
        note("vae_decoder", latent_sample=latents, sample=result[0])

    for name in TOKENIZER_OF:
        if (encoder := getattr(pipeline, name, None)) is not None:
            encoder.forward = after(encoder.forward, text_encoder(name))
    pipeline.unet.forward = after(pipeline.unet.forward, unet)
    pipeline.vae.encode, pipeline.vae.decode = (
        after(pipeline.vae.encode, encode),
        after(pipeline.vae.decode, decode),
    )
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
