"""Finds the weights that a LoRA's modules change, under each spelling that trainers use."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from publisher import events
from publisher.arrays import Array
from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.components import role_of
from publisher.families.slots import TRANSFORMER, UNET
from publisher.networks.original_names import Counterpart, original_modules
from publisher.networks.tensor_views import with_prefix_replaced
from publisher.networks.unet.tensor_names import unet_prefixes
from publisher.schedulers import Config
from publisher.sources.formats.lora_file import LoraFile, Module, flattened

# The layers that diffusers' `fuse_qkv_projections` makes, and their parts.
_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}
_OTHER_FAMILY = "It was probably trained for another family."


@dataclass(frozen=True)
class LoraTarget:
    """What one module changes in the slot `network`: for each weight, the rows of the change that it gets."""

    module: Module
    network: str
    rows: dict[str, Array]


def _slot_of(module: Module, configs: Mapping[str, Config]) -> str:
    """Trainers agree neither on the denoiser's name nor on T5's number."""
    if role_of(module.network) == "denoiser":
        return TRANSFORMER.name if TRANSFORMER.name in configs else UNET.name
    if flattened(module.name).startswith("encoder_block_"):
        return next((name for name, config in configs.items() if "d_kv" in config), module.network)
    return module.network


def _spellings(slot: str, network: Network, modules: set[str]) -> Iterator[tuple[str, Counterpart]]:
    if slot == TRANSFORMER.name:
        yield from original_modules(network.class_name, network.config).items()
    # kohya names an SDXL UNet's modules as the original code does.
    originals = {new: old for old, new in unet_prefixes(network.config).items()} if slot == UNET.name else {}
    for module in modules:
        for spelling in {module, with_prefix_replaced(module, originals)}:
            yield spelling, Counterpart((module,))
            if spelling.endswith(".to_out.0"):
                yield spelling.removesuffix(".0"), Counterpart((module,))
        parent, _, last = module.rpartition(".")
        for fused, parts in _FUSED.items():
            if last == parts[0]:
                yield f"{parent}.{fused}", Counterpart(tuple(f"{parent}.{part}" for part in parts))


def _counterparts(slot: str, network: Network) -> dict[str, Counterpart]:
    """By flattened name."""
    modules = {
        name.removesuffix(".weight")
        for name, tensor in network.tensors.items()
        if name.endswith(".weight") and len(tensor.shape) > 1 and all(tensor.shape)
    }
    return {
        flattened(spelling): counterpart
        for spelling, counterpart in _spellings(slot, network, modules)
        if modules.issuperset(counterpart.modules)
    }


def _rows(lora: LoraFile, module: Module, counterpart: Counterpart, network: Network) -> dict[str, Array]:
    shapes = {f"{name}.weight": network.tensors[f"{name}.weight"].shape for name in counterpart.modules}
    counts = [each[0] for each in shapes.values()]
    shape = (sum(counts), *next(iter(shapes.values()))[1:])
    norms = module.magnitude and math.prod(module.magnitude.shape)
    if module.update.shape != (shape[0], math.prod(shape[1:])) or norms not in (None, shape[module.by_input]):
        raise SourceError(
            f"{lora.place} does not fit the source: {module.key} has a change of shape "
            f"{module.update.shape} for a weight of shape {shape}. {_OTHER_FAMILY}"
        )
    order = np.roll(np.arange(shape[0]), shape[0] // 2 if counterpart.swaps_halves else 0)
    return dict(zip(shapes, np.split(order, np.cumsum(counts)[:-1]), strict=True))


def _once_each(lora: LoraFile, targets: list[LoraTarget]) -> list[LoraTarget]:
    """Some files hold a change under two spellings. As in diffusers, the one with its own names counts."""

    def has_own_name(target: LoraTarget) -> bool:
        return [flattened(name) for name in target.rows] == [flattened(f"{target.module.name}.weight")]

    owners: dict[tuple[str, str], LoraTarget] = {}
    kept = []
    for target in sorted(targets, key=has_own_name, reverse=True):
        weights = [(target.network, name) for name in target.rows]
        earlier = [owners[weight] for weight in weights if weight in owners]
        if not earlier:
            owners |= dict.fromkeys(weights, target)
            kept.append(target)
        elif has_own_name(target) or len(earlier) < len(weights) or not all(map(has_own_name, earlier)):
            raise SourceError(
                f"{lora.place} changes one weight twice, as {earlier[0].module.key} and {target.module.key}."
            )
    if len(kept) < len(targets):
        events.notice(f"{lora.place} names some weights twice. The modules with diffusers' names count.")
    return kept


def targets_of(
    lora: LoraFile, networks: Mapping[str, Network], configs: Mapping[str, Config]
) -> list[LoraTarget]:
    """`configs` are those of all the source's networks. Modules for one that is not built are skipped."""
    slots = [(module, _slot_of(module, configs)) for module in lora.modules]
    wanted = [(module, slot) for module, slot in slots if slot in networks or slot not in configs]
    tables = {
        slot: _counterparts(slot, networks[slot]) for slot in {slot for _, slot in wanted} & {*networks}
    }
    found = [(module, slot, tables.get(slot, {}).get(flattened(module.name))) for module, slot in wanted]
    if unmatched := [module.key for module, _, counterpart in found if counterpart is None]:
        raise SourceError(
            f"{lora.place} does not fit the source: {len(unmatched)} of its {len(wanted)} modules match "
            f"nothing, such as {unmatched[0]}. {_OTHER_FAMILY}"
        )
    targets = [
        LoraTarget(module, slot, _rows(lora, module, counterpart, networks[slot]))
        for module, slot, counterpart in found
        if counterpart
    ]
    return _once_each(lora, targets)
