"""The base of the stand-ins: what diffusers' pipelines call in place of torch's networks.

To the pipeline each is an fp32 module on the CPU, whatever its graph's precision and device. Latents and
random numbers are then those of torch diffusers on the CPU, and so is the picture for a seed.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from diffusers.configuration_utils import FrozenDict

from publisher.arrays import Array, Arrays
from publisher.artifact.manifest import Port
from publisher.errors import PublisherError
from publisher.families.slots import Role
from publisher.schedulers import Config

# A text encoder is given a second graph under this name, which also takes a row to add to attention's scores.
MASKED_ENCODER = "masked_text_encoder"
ATTENTION_BIAS = "attention_bias"


class Runner(Protocol):
    """One graph of an artifact."""

    name: str
    inputs: Sequence[Port]

    def __call__(self, given: Mapping[str, Array]) -> Arrays: ...


class Note(Protocol):
    """Takes one call of a network: its inputs and results, under the names that the role's graph has."""

    def __call__(self, role: Role, /, **tensors: Any) -> None: ...


def config_with_defaults(model_class: Any, config: Config) -> Any:
    """The config as diffusers' own class would hold it."""
    parameters = inspect.signature(model_class.__init__).parameters
    return FrozenDict({name: each.default for name, each in parameters.items() if name != "self"} | config)


def refuse_arguments(network: str, given: Mapping[str, Any]) -> None:
    """Raise for any that has a value. Ignoring one would give a wrong picture in silence."""
    if names := [name for name, value in given.items() if value is not None]:
        raise PublisherError(f"The {network} graph has no input for: {', '.join(names)}.")


def require_inputs(
    network: str, graph: Runner, tensors: Mapping[str, Any], others: Mapping[str, Any]
) -> None:
    """Raise unless the graph takes all the tensors, and the other arguments have no value."""
    taken = {port.name for port in graph.inputs}
    refuse_arguments(
        network, {**others, **{name: each for name, each in tensors.items() if name not in taken}}
    )


def watch(module: Any, method: str, noting: Callable[..., None]) -> None:
    """Have `noting` called after each call of the method, with its result and then its arguments."""
    original = getattr(module, method)

    def noted(*arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        noting(result, *arguments, **named)
        return result

    setattr(module, method, noted)


def first(outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return next(iter(outputs.values()))


class GraphModule(torch.nn.Module):
    """`graphs` has the network's graphs that are at hand, by role."""

    config: Any = None
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, config: Any, graphs: Mapping[str, Runner]) -> None:
        # Not that of a library's class, from which a stand-in may also inherit: it would make the layers.
        torch.nn.Module.__init__(self)
        self.config, self.graphs = config, graphs

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        """Note each call that a pipeline makes of the library's own module, as a call of a graph."""

    def graph(self, role: str) -> Runner:
        if role not in self.graphs:
            raise PublisherError(
                f"This needs the {role.replace('_', ' ')}, which the artifact or this copy of it lacks."
            )
        return self.graphs[role]

    def fixed_length(self, role: str, name: str) -> int | None:
        """The tokens that the graph takes in this input, or None where it takes any number."""
        length = next(port.shape[1] for port in self.graph(role).inputs if port.name == name)
        return length if isinstance(length, int) else None

    def run(self, role: str, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        graph = self.graph(role)
        arrays = graph(
            {
                name: (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
                for name, tensor in inputs.items()
            }
        )
        outputs = {
            name: torch.from_numpy(each.astype(np.float32, copy=False)) for name, each in arrays.items()
        }
        if not all(tensor.isfinite().all() for tensor in outputs.values()):
            raise PublisherError(
                f"The {graph.name} graph gave NaN or infinity, so the picture would be black. "
                "Check the files with `publisher verify`, and try a lower guidance or an fp32 variant."
            )
        return outputs
