"""The small files around the graphs, as optimum's and diffusers' ONNX pipelines read them."""

import json
from collections.abc import Collection
from typing import Any

from publisher.builder.public_fields import INDEX, only, public_file
from publisher.checkpoint import Checkpoint
from publisher.families.components import NETWORK_OF, role_of
from publisher.families.known import pipelines_of
from publisher.families.slots import SAFETY_CHECKER, VAE
from publisher.networks.kinds import kind_of
from publisher.recipe.spec import LicenseFile
from publisher.sources.formats.blueprint_reading import licence_content
from publisher.sources.locations.places import local_place, reporting_file_errors

_GRAPH, _ABSENT = ["diffusers", "OnnxRuntimeModel"], [None, None]


def _json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def component_config(class_name: str, config: dict[str, Any]) -> bytes:
    config = only(kind_of(class_name).public_fields, config)
    if "model_type" in config:
        if "num_layers" in config:
            # optimum counts a text encoder's layers by transformers' other name for T5's field.
            config["num_hidden_layers"] = config["num_layers"]
        return _json(config | {"architectures": [class_name]})
    if "force_upcast" in config:
        # The graph is safe as it is, and optimum cannot upcast a session.
        config["force_upcast"] = False
    return _json(config | {"_class_name": class_name})


def _has(index: dict[str, Any], name: str) -> bool:
    return isinstance(index.get(name), list) and index[name] != _ABSENT


def left_out(checkpoint: Checkpoint, components: Collection[str]) -> tuple[str, ...]:
    index = checkpoint.index or {VAE.name: _GRAPH}
    return tuple(
        name for name, network in NETWORK_OF.items() if _has(index, network) and name not in components
    )


def _with_source_classes(
    index: dict[str, Any], checkpoint: Checkpoint, components: Collection[str]
) -> dict[str, Any]:
    """OpenVINO GenAI chooses how to load a graph by the class of its network."""
    index = {name: entry for name, entry in index.items() if name not in VAE.components.values()}
    for name in {NETWORK_OF[each] for each in components if each in NETWORK_OF} - {SAFETY_CHECKER.name}:
        library = "transformers" if role_of(name) == "text_encoder" else "diffusers"
        index[name] = [library, checkpoint.networks[name].class_name]
    return index


def pipeline_files(checkpoint: Checkpoint, components: Collection[str], as_ir: bool) -> dict[str, bytes]:
    """The files that belong to no component. A lone VAE is no pipeline, and has no model_index.json.

    The index lists no ControlNet, so that loaders which know of none still load the plain pipeline.
    """
    files = {path: public_file(path, data) for path, data in checkpoint.files.items()}
    if checkpoint.index is None:
        return files
    index = only(INDEX, checkpoint.index)
    for name, network in NETWORK_OF.items():
        if name in components:
            index[name] = _GRAPH
        elif network in checkpoint.index:
            index[name] = _ABSENT
    index.pop(VAE.name, None)
    pipelines, checker = pipelines_of(index["_class_name"]), SAFETY_CHECKER.name
    if pipelines and pipelines.has_safety_checker:
        # Intel's loaders cannot run it as IR, and optimum-intel fails if it is listed.
        index["requires_safety_checker"] = checker in components and not as_ir
        if not index["requires_safety_checker"]:
            index[checker] = index["feature_extractor"] = _ABSENT
        if checker not in components:
            files = {path: data for path, data in files.items() if not path.startswith("feature_extractor/")}
    index = _with_source_classes(index, checkpoint, components) if as_ir else index
    return files | {"model_index.json": _json(index)}


def with_license_file(files: dict[str, bytes], own: LicenseFile) -> dict[str, bytes]:
    """The source's licence still applies, so a file of the same name is kept under another."""
    with reporting_file_errors():
        content = licence_content(local_place(own.path))
    clashing = [name for name in files if name.lower() == own.name.lower()]
    kept = {
        own.name.replace("LICENSE", "LICENSE-SOURCE"): files[name]
        for name in clashing
        if files[name] != content
    }
    return {name: data for name, data in files.items() if name not in clashing} | kept | {own.name: content}
