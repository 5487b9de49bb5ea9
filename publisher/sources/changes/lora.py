"""Merging LoRAs into a network's weights as each tensor is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from publisher.arrays import Array
from publisher.cache import key_of
from publisher.checkpoint import Network, StoredTensor, Tensors
from publisher.schedulers import Config
from publisher.sources.changes.lora_targets import LoraTarget, targets_of
from publisher.sources.formats.lora_file import LoraFile
from publisher.sources.locations import model_files

# In smaller blocks, most of the time goes to BLAS threads waiting for each other.
_BLOCK_ELEMENTS = 2**22
# Keeps a row of zeros from dividing by zero.
_TINY = 1e-30


@dataclass(frozen=True)
class _Merge:
    """One module of a LoRA at its scale. `bases` are the weights that it changes, as they were before."""

    target: LoraTarget
    scale: float
    bases: Tensors

    def read(self, name: str) -> Array:
        """In float64, where float32 products would differ between CPUs; by rows, to bound the memory."""
        module, weight = self.target.module, self._base(name)
        if module.magnitude is None:
            for block, change in self._changes(name, weight):
                weight[block] += np.multiply(change, module.gain * self.scale, out=change)
        else:
            self._merge_dora(name, weight, module.magnitude.read().astype(np.float64).reshape(-1))
        return weight.reshape(self.bases[name].shape)

    def _base(self, name: str) -> Array:
        """As the rows, the inputs, and a convolution's kernel."""
        base = self.bases[name]
        return base.read().astype(np.float32, copy=False).reshape(*base.shape[:2], -1)

    def _changes(self, name: str, weight: Array) -> Iterator[tuple[slice, Array]]:
        rows, own = self.target.module.update.rows(), self.target.rows[name]
        step = max(1, _BLOCK_ELEMENTS // weight[0].size)
        for block in (slice(start, start + step) for start in range(0, len(weight), step)):
            yield block, rows(own[block]).reshape(weight[block].shape)

    def _changed(self, name: str, weight: Array) -> Iterator[tuple[slice, Array]]:
        for block, change in self._changes(name, weight):
            yield block, weight[block] + self.target.module.gain * change

    def _merge_dora(self, name: str, weight: Array, magnitude: Array) -> None:
        """Move the weight `scale` of the way to the changed weight with the DoRA's norms."""
        by_input = None
        if self.target.module.by_input:
            # An input's norm is over all the parts of a fused weight.
            squares = sum(
                np.square(changed).sum((0, 2))
                for part in self.bases
                for _, changed in self._changed(part, weight if part == name else self._base(part))
            )
            by_input = (magnitude / np.sqrt(squares + _TINY))[:, None]
        for block, changed in self._changed(name, weight):
            factors = by_input
            if factors is None:
                norms = np.sqrt(np.square(changed).sum((1, 2)) + _TINY)
                factors = (magnitude[self.target.rows[name][block]] / norms)[:, None, None]
            weight[block] += self.scale * (changed * factors - weight[block])


def with_loras(
    networks: dict[str, Network], loras: list[tuple[LoraFile, float]], configs: Mapping[str, Config]
) -> dict[str, Network]:
    """`configs` are those of all the source's networks, built or not."""
    merged = dict(networks)
    for lora, scale in loras:
        targets = targets_of(lora, networks, configs)
        files = [file.fingerprint() for file in model_files.files_used(lora.place, ())]
        for slot in {target.network for target in targets}:
            network, tensors = merged[slot], dict(merged[slot].tensors)
            for target in (each for each in targets if each.network == slot):
                merge = _Merge(target, scale, {name: tensors[name] for name in target.rows})
                for name, base in merge.bases.items():
                    tensors[name] = StoredTensor(base.shape, partial(merge.read, name))
            merged[slot] = replace(
                network, tensors=tensors, fingerprint=key_of(network.fingerprint, files, scale)
            )
    return merged
