"""Merging LoRAs into a network's weights as each tensor is read."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from publisher.arrays import Array
from publisher.cache import key_of
from publisher.checkpoint import Network, StoredTensor
from publisher.errors import SourceError
from publisher.networks.tensor_views import with_prefix_replaced
from publisher.networks.unet.tensor_names import unet_prefixes
from publisher.sources.formats.lora_file import LoraFile, Module, flattened
from publisher.sources.locations import model_files

# In smaller blocks, most of the time goes to BLAS threads waiting for each other.
_BLOCK_ELEMENTS = 2**22
# Keeps a row of zeros from dividing by zero.
_TINY = 1e-30


@dataclass(frozen=True)
class _Merged:
    """`changes` are modules, each with its LoRA's scale."""

    base: StoredTensor
    changes: tuple[tuple[Module, float], ...]

    def read(self) -> Array:
        """In float64, where float32 products would differ between CPUs; by rows, to bound the memory."""
        weight = self.base.read().astype(np.float32, copy=False).reshape(self.base.shape[0], -1)
        step = max(1, _BLOCK_ELEMENTS // weight.shape[1])
        blocks = [slice(start, start + step) for start in range(0, len(weight), step)]
        for module, scale in self.changes:
            if module.magnitude is None:
                rows = module.update.rows()
                for block in blocks:
                    change = rows(block)
                    weight[block] += np.multiply(change, module.gain * scale, out=change)
            else:
                _merge_dora(weight, self.base.shape[1], module, scale, blocks)
        return weight.reshape(self.base.shape)


def _merge_dora(weight: Array, inputs: int, module: Module, scale: float, blocks: list[slice]) -> None:
    """Move the weight `scale` of the way to the changed weight with the DoRA's norms."""
    assert module.magnitude is not None
    rows, magnitude = module.update.rows(), module.magnitude.read().astype(np.float64).reshape(-1)

    def changed(block: slice) -> Array:
        return (weight[block] + module.gain * rows(block)).reshape(len(weight[block]), inputs, -1)

    if module.by_input:
        squares = sum(np.square(changed(block)).sum((0, 2)) for block in blocks)
        factors = np.broadcast_to((magnitude / np.sqrt(squares + _TINY))[:, None], (len(weight), inputs, 1))
    else:
        squares = np.concatenate([np.square(changed(block)).sum((1, 2)) for block in blocks])
        factors = (magnitude / np.sqrt(squares + _TINY))[:, None, None]
    for block in blocks:
        weight[block] += scale * (
            (changed(block) * factors[block]).reshape(weight[block].shape) - weight[block]
        )


def _weights_by_spelling(name: str, network: Network) -> dict[str, str]:
    """kohya names an SDXL UNet's modules as the original code does, and the rest as diffusers does."""
    originals = {new: old for old, new in unet_prefixes(network.config).items()} if name == "unet" else {}
    weights = {}
    for key, tensor in network.tensors.items():
        if key.endswith(".weight") and len(tensor.shape) > 1 and all(tensor.shape):
            module = key.removesuffix(".weight")
            weights[flattened(module)] = key
            weights[flattened(with_prefix_replaced(module, originals))] = key
    return weights


def _fits(module: Module, shape: tuple[int, ...]) -> bool:
    norms = module.magnitude and math.prod(module.magnitude.shape)
    return module.update.shape == (shape[0], math.prod(shape[1:])) and norms in (None, shape[module.by_input])


def with_loras(
    networks: dict[str, Network], loras: list[tuple[LoraFile, float]], available: Collection[str]
) -> dict[str, Network]:
    """`available` names all the source's networks; what a LoRA has for those not being built is skipped."""
    spellings = {name: _weights_by_spelling(name, network) for name, network in networks.items()}
    changes: dict[str, dict[str, list[tuple[Module, float]]]] = {name: {} for name in networks}
    applied: dict[str, list[tuple[list[str], float]]] = {name: [] for name in networks}
    for lora, scale in loras:
        wanted = [each for each in lora.modules if each.network in networks or each.network not in available]
        keys = [spellings.get(each.network, {}).get(flattened(each.name)) for each in wanted]
        if unmatched := [module.key for module, key in zip(wanted, keys, strict=True) if key is None]:
            raise SourceError(
                f"{lora.place} does not fit the source: {len(unmatched)} of its {len(wanted)} modules match "
                f"nothing, such as {unmatched[0]}. It was probably trained for another family."
            )
        for module, key in zip(wanted, filter(None, keys), strict=True):
            shape = networks[module.network].tensors[key].shape
            if not _fits(module, shape):
                raise SourceError(
                    f"{lora.place} does not fit the source: {module.key} has a change of shape "
                    f"{module.update.shape} for a weight of shape {shape}. It was probably trained for "
                    "another family."
                )
            changes[module.network].setdefault(key, []).append((module, scale))
        for name in {module.network for module in wanted}:
            applied[name].append(
                ([file.fingerprint() for file in model_files.files_used(lora.place, ())], scale)
            )

    merged = dict(networks)
    for name, network in networks.items():
        if changes[name]:
            tensors = dict(network.tensors)
            for key, modules in changes[name].items():
                tensors[key] = StoredTensor(tensors[key].shape, _Merged(tensors[key], (*modules,)).read)
            fingerprint = key_of(network.fingerprint, applied[name])
            merged[name] = replace(network, tensors=tensors, fingerprint=fingerprint)
    return merged
