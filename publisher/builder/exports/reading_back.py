"""Reads an export's weights back under their modules' names, which makes it a checkpoint like any other."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from publisher import events, memos
from publisher.build_key import tool_versions
from publisher.builder.exports.original_comparison import error_against_original
from publisher.cache import Staleness, key_of
from publisher.checkpoint import Checkpoint, Network, StoredTensor, Tensors
from publisher.code_hashes import tracing_code
from publisher.errors import SourceError
from publisher.families.components import network_of, role_of
from publisher.networks.kinds import kind_of
from publisher.recipe.spec import Recipe
from publisher.sources.changes.draft import Draft
from publisher.sources.formats import detection
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.onnx_export.foreign_graph import (
    ForeignGraph,
    module_of,
    read_foreign_graph,
    reporting_invalid,
)
from publisher.sources.formats.onnx_export.weight_matching import Rename, matched_weights, require_plain_graph
from publisher.sources.formats.onnx_pipeline import ExportedGraph, UnrecognisedExport
from publisher.template import Frozen, names_module


class ModuleOutline(Frozen):
    """A network's modules, and the shape of each of its parameters by the name that files give it."""

    modules: tuple[str, ...]
    parameters: dict[str, tuple[int, ...]]


def _outline(name: str, network: Network, is_stale: Staleness) -> ModuleOutline:
    """Memoized, so that a warm build imports no torch."""

    def make() -> ModuleOutline:
        from publisher.networks.skeleton import skeleton

        try:
            module, names = skeleton(network.class_name, network.config)
        except SourceError as error:
            raise UnrecognisedExport(f"the config of {name} describes no {network.class_name}") from error
        return ModuleOutline(
            modules=tuple(each for each, _ in module.named_modules()),
            parameters={each: tuple(value.shape) for value, each in names.items()},
        )

    key = key_of("outline", network.class_name, network.config, tool_versions(), tracing_code())
    return memos.memoized("templates", key, ModuleOutline, make, is_stale)


def _fit_channels(blueprint: Blueprint, component: str, foreign: ForeignGraph) -> None:
    """A borrowed config does not know whether the denoiser inpaints; its first convolution does."""
    kernels = (node.inputs[1] for node in foreign.model.graph if node.op_type == "Conv")
    shape = next((kernel.shape for kernel in kernels if kernel is not None), None)
    if shape and isinstance(shape[1], int):
        try:
            detection.fit_channels(blueprint, shape[1], component)
        except SourceError as error:
            raise UnrecognisedExport(f"{component} takes {shape[1]} channels") from error


def _require_networks_own_names(
    recipe: Recipe, component: str, foreign: ForeignGraph, outline: ModuleOutline
) -> None:
    """A `keep_fp32` that names modules as only the graph does was written for a repacked graph."""
    for pattern in (
        each for variant in recipe.variants.values() for each in variant.modules_in_fp32(component)
    ):
        if not any(names_module(pattern, module) for module in outline.modules) and any(
            names_module(pattern, module_of(node)) for node in foreign.model.graph
        ):
            raise UnrecognisedExport(
                f"`keep_fp32` names {pattern} as the graph of {component} does, and its network does not"
            )


def _renamer(network: Network) -> Rename:
    return lambda tensors: kind_of(network.class_name).rename(tensors, network.config, network.class_name)


def _missing(network: str, parameter: str, shape: tuple[int, ...]) -> StoredTensor:
    def read() -> NoReturn:
        raise UnrecognisedExport(f"no weight of {network} can be identified as {parameter}")

    return StoredTensor(shape, read)


def _with_tensors(name: str, network: Network, found: Tensors, outline: ModuleOutline) -> Network:
    """The network with the tensors that were found, if they are those that its config describes.

    Where it lacks a role, some are rightly missing. The comparison shows if any of them is needed after all.
    """
    for parameter, shape in outline.parameters.items():
        if parameter not in found and not network.lacks:
            raise UnrecognisedExport(f"no weight of {name} can be identified as {parameter}")
        if parameter in found and found[parameter].shape != shape:
            raise UnrecognisedExport(
                f"{parameter} of {name} is {list(found[parameter].shape)}, and its config says {list(shape)}"
            )
    tensors = {
        each: found.get(each) or _missing(name, each, shape) for each, shape in outline.parameters.items()
    }
    return replace(network, tensors=tensors, fingerprint=key_of("read back", network.fingerprint))


def _note(errors: Mapping[str, float]) -> str:
    worst = max(errors, key=errors.__getitem__)
    return (
        "Its weights were read back from an ONNX export. In torch they give the results of the export's own "
        f"graphs to a relative error of {errors[worst]:.1e} at most ({worst})."
    )


def with_weights_read_back(
    recipe: Recipe, draft: Draft, graphs: Mapping[str, ExportedGraph], is_stale: Staleness
) -> Draft:
    """A copy of the draft whose networks have their tensors, and give the results of the graphs.

    Raises UnrecognisedExport otherwise. Every check level compares, because nothing else can show that a
    graph does what its config describes.
    """
    blueprint = copy.deepcopy(draft.blueprint)
    networks = {name: replace(each, config=blueprint.configs[name]) for name, each in draft.networks.items()}
    found: dict[str, Tensors] = {name: {} for name in networks}
    outlines = {}
    for component, graph in graphs.items():
        name = network_of(component)
        network = networks[name]
        with events.step(f"Reading {component}"), reporting_invalid(graph.label):
            foreign = read_foreign_graph(graph)
            require_plain_graph(component, foreign.model)
            if role_of(component) == "denoiser":
                _fit_channels(blueprint, component, foreign)
            outlines[name] = outline = _outline(name, network, is_stale)
            _require_networks_own_names(recipe, component, foreign, outline)
            found[name] |= matched_weights(component, foreign, outline.parameters, _renamer(network))
    networks = {
        name: _with_tensors(name, each, found[name], outlines[name]) for name, each in networks.items()
    }
    unchanged = Checkpoint(
        networks, blueprint.index, {}, None, blueprint.geometry(), originals=blueprint.originals
    )
    errors = {
        name: error_against_original(unchanged, name, graph, is_stale) for name, graph in graphs.items()
    }
    blueprint.notes += [_note(errors)] if errors else []
    return replace(draft, blueprint=blueprint, networks=networks)
