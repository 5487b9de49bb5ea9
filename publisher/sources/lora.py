"""Merging LoRAs into a network's weights as each tensor is read."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from publisher.cache import key_of
from publisher.checkpoint import Network, StoredTensor
from publisher.errors import SourceError
from publisher.sources import layout, naming
from publisher.sources.lora_file import Factors, flattened, read_lora
from publisher.sources.places import Place
from publisher.sources.tensors import Array

# In smaller blocks, most of the time goes to BLAS threads waiting for each other.
_BLOCK_ELEMENTS = 2**22


@dataclass(frozen=True)
class _Merged:
    base: StoredTensor
    changes: tuple[Factors, ...]

    def read(self) -> Array:
        """In float64, where float32 products would differ between CPUs; by rows, to bound the memory."""
        weight = self.base.read().astype(np.float32, copy=False).reshape(self.base.shape[0], -1)
        down = np.vstack([_matrix(change.down) for change in self.changes])
        up = np.hstack([_matrix(change.up) * change.gain for change in self.changes])
        step = max(1, _BLOCK_ELEMENTS // weight.shape[1])
        for start in range(0, len(weight), step):
            weight[start : start + step] += up[start : start + step] @ down
        return weight.reshape(self.base.shape)


def _matrix(tensor: StoredTensor) -> Array:
    return tensor.read().astype(np.float64).reshape(tensor.shape[0], -1)


def _weights_by_spelling(name: str, network: Network) -> dict[str, str]:
    """kohya names an SDXL UNet's modules as the original code does, and the rest as diffusers does."""
    originals = (
        {new: old for old, new in naming.unet_prefixes(network.config).items()} if name == "unet" else {}
    )
    weights = {}
    for key, tensor in network.tensors.items():
        if key.endswith(".weight") and len(tensor.shape) > 1 and all(tensor.shape):
            module = key.removesuffix(".weight")
            weights[flattened(module)] = key
            weights[flattened(naming.with_prefix_replaced(module, originals))] = key
    return weights


def _fits(factors: Factors, shape: tuple[int, ...]) -> bool:
    return factors.up.shape[0] == shape[0] and math.prod(factors.down.shape[1:]) == math.prod(shape[1:])


def with_loras(
    networks: dict[str, Network], loras: list[tuple[Place, float]], available: Collection[str]
) -> dict[str, Network]:
    """`available` names all the source's networks; what a LoRA has for those not being built is skipped."""
    spellings = {name: _weights_by_spelling(name, network) for name, network in networks.items()}
    changes: dict[str, dict[str, list[Factors]]] = {name: {} for name in networks}
    applied: dict[str, list[tuple[list[str], float]]] = {name: [] for name in networks}
    for place, scale in loras:
        wanted = [f for f in read_lora(place) if f.network in networks or f.network not in available]
        keys = [spellings.get(f.network, {}).get(flattened(f.module)) for f in wanted]
        if unmatched := [factors.key for factors, key in zip(wanted, keys, strict=True) if key is None]:
            raise SourceError(
                f"{place} does not fit the source: {len(unmatched)} of its {len(wanted)} modules match "
                f"nothing, such as {unmatched[0]}. It was probably trained for another family."
            )
        for factors, key in zip(wanted, filter(None, keys), strict=True):
            shape = networks[factors.network].tensors[key].shape
            if not _fits(factors, shape):
                raise SourceError(
                    f"{place} does not fit the source: {factors.key} has factors of shapes "
                    f"{factors.up.shape} and {factors.down.shape} for a weight of shape {shape}. "
                    "It was probably trained for another family."
                )
            changes[factors.network].setdefault(key, []).append(replace(factors, gain=factors.gain * scale))
        for name in {factors.network for factors in wanted}:
            applied[name].append(([file.fingerprint() for file in layout.files_used(place, ())], scale))

    merged = dict(networks)
    for name, network in networks.items():
        if changes[name]:
            tensors = dict(network.tensors)
            for key, factors_of_key in changes[name].items():
                tensors[key] = StoredTensor(
                    tensors[key].shape, _Merged(tensors[key], (*factors_of_key,)).read
                )
            fingerprint = key_of(network.fingerprint, applied[name])
            merged[name] = replace(network, tensors=tensors, fingerprint=fingerprint)
    return merged
