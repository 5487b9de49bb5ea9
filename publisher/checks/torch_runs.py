"""Runs the unmodified torch modules, holding one layer's weights at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from publisher.arrays import Arrays
from publisher.checkpoint import Network, StoredTensor
from publisher.families.slots import Role
from publisher.networks.kinds import kind_of
from publisher.networks.skeleton import skeleton

# Pixels, over the batch, up to which double precision takes no more than seconds.
_MOST_PIXELS_IN_FP64 = 2**16
# An encoder whose activations pass this has attention that magnifies rounding.
# SDXL's reach 400,000, SD1.5's 1,000.
_MAGNIFYING_PEAK = 10_000
# One for all released parameters. Small allocations between the large ones would keep those from being freed.
_ZERO = torch.zeros(())


def _stored(tensor: StoredTensor) -> torch.Tensor:
    """In its own type. Each step of a picture reads every weight again, so this avoids copies."""
    array = (tensor.map or tensor.read)()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _read(tensor: StoredTensor, dtype: str) -> torch.Tensor:
    stored = _stored(tensor)
    if stored.dtype == getattr(torch, dtype):
        return stored
    # numpy asks for huge pages. With torch's own memory, most of the time goes into page faults.
    return torch.from_numpy(np.empty(tensor.shape, dtype)).copy_(stored)


def _look_up(table: StoredTensor, dtype: str, indices: torch.Tensor) -> torch.Tensor:
    """Widens only the rows that are asked for. Qwen3's whole table would take 1.5 GB."""
    return torch.nn.functional.embedding(indices, _stored(table)).to(getattr(torch, dtype))


def _assign(layer: Any, *hook_arguments: object, tensors: Mapping[str, StoredTensor], dtype: str) -> None:
    for name, tensor in tensors.items():
        parameter: Any = torch.nn.Parameter(_read(tensor, dtype), requires_grad=False)
        parameter.reread = partial(_read, tensor, dtype)
        setattr(layer, name, parameter)


def rereading_weights() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this, a backward pass reads a streamed module's weights again in place of keeping them."""

    def pack(tensor: Any) -> Callable[[], torch.Tensor]:
        reread = getattr(tensor, "reread", None) or getattr(tensor._base, "reread", None)
        if reread is None:
            return tensor.detach().detach  # type: ignore[no-any-return]
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: reread().as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())


def _release(layer: Any, *hook_arguments: object) -> None:
    """Parameters that take no memory, and still tell a pipeline that the module is on the CPU."""
    for name, value in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, torch.nn.Parameter(_ZERO.expand(value.shape), requires_grad=False))


def streamed_module(network: Network, dtype: str = "float32") -> Any:
    """The module in `dtype`. Each layer reads its weights when it is called and drops them afterwards."""
    module, names = skeleton(network.class_name, network.config)
    for layer in module.modules():
        own = {name: network.tensors[names[value]] for name, value in layer.named_parameters(recurse=False)}
        # FLUX.2's pipeline reads a batch norm's statistics, and never calls it.
        if next(layer.children(), None) is not None or isinstance(layer, torch.nn.BatchNorm2d):
            _assign(layer, tensors=own, dtype=dtype)
        elif type(layer) is torch.nn.Embedding:
            _release(layer)
            layer.forward = partial(_look_up, own["weight"], dtype)  # type: ignore[method-assign]
        elif own:
            _release(layer)
            layer.register_forward_pre_hook(partial(_assign, tensors=own, dtype=dtype))
            layer.register_forward_hook(_release)
    return module


def call(network: Network, role: Role, module: Any, inputs: Arrays) -> Mapping[str, torch.Tensor]:
    """Call the network's module as its graph for this role was traced."""
    own = kind_of(network.class_name).torch_network.calls[role]
    return (own.reference or own.run)(
        module, **{name: torch.from_numpy(array) for name, array in inputs.items()}
    )


def run_in_torch(network: Network, role: Role, inputs: Arrays) -> Arrays:
    module, peaks = streamed_module(network), [0.0]
    if watched := kind_of(network.class_name).torch_network.magnifies_rounding.get(role):
        module.get_submodule(watched).register_forward_hook(
            lambda layer, given, output: peaks.append(float(output.abs().max()))
        )
    with torch.no_grad():
        outputs = call(network, role, module, inputs)
        if max(peaks) > _MAGNIFYING_PEAK and next(iter(inputs.values()))[:, 0].size <= _MOST_PIXELS_IN_FP64:
            # On small pictures, torch's own fp32 is then up to 7e-5 from the truth.
            doubles = {name: array.astype(np.float64) for name, array in inputs.items()}
            outputs = call(network, role, streamed_module(network, "float64"), doubles)
    return {
        name: (each.float() if each.is_floating_point() else each).numpy() for name, each in outputs.items()
    }
