"""A network's torch module, made from its config with no weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from publisher.errors import SourceError
from publisher.families.slots import Role
from publisher.graph.tracing.trace import Call
from publisher.networks.kinds import kind_of
from publisher.schedulers import Config


def _from_diffusers(class_name: str, config: Config) -> Any:
    import diffusers

    return getattr(diffusers, class_name).from_config(config)


@dataclass(frozen=True)
class TorchNetwork:
    """How a kind of network is made and called. `calls` has one for each role that it can take."""

    calls: Mapping[Role, Call]
    # Makes the module from its class's name and its config.
    construct: Callable[[str, Config], Any] = _from_diffusers
    # Takes the class's name and a parameter's, and gives the name that files have for that parameter.
    stored_name: Callable[[str, str], str] = field(default=lambda class_name, name: name)
    # For a role, the module whose large results make fp32 too coarse for a reference.
    magnifies_rounding: Mapping[Role, str] = field(default_factory=dict)


class _SkipInitialization(TorchFunctionMode):
    """Random initialization of weightless tensors does nothing, and takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"] if "tensor" in kwargs else args[0]
        return func(*args, **kwargs)


def skeleton(class_name: str, config: Config) -> tuple[Any, dict[Any, str]]:
    """The module, in evaluation mode and on the meta device, and the name that files give each parameter."""
    network = kind_of(class_name).torch_network
    try:
        with torch.device("meta"), _SkipInitialization():
            module = network.construct(class_name, copy.deepcopy(config)).eval().requires_grad_(False)
    except Exception as error:  # The libraries meet a wrong value with whatever error comes first.
        cause = " ".join(str(error).split())[:300]
        raise SourceError(f"The config.json does not describe a {class_name}: {cause}") from error
    stored = module.state_dict().keys()
    for name, buffer in list(module.named_buffers()):
        # To a build, a buffer that checkpoints store is one more weight.
        if name in stored and buffer.is_floating_point():
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, torch.nn.Parameter(buffer, requires_grad=False))
    for child in module.modules():
        # The one buffer that no checkpoint needs to supply.
        if hasattr(child, "position_ids"):
            child.position_ids = torch.arange(child.position_ids.shape[-1])[None]
    return module, {value: network.stored_name(class_name, name) for name, value in module.named_parameters()}
