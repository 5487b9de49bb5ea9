"""The small files around the graphs, as optimum's and diffusers' ONNX pipelines read them."""

import json
from collections.abc import Collection
from typing import Any

from publisher.builder.public_fields import INDEX, NETWORKS, only, public_file
from publisher.checkpoint import Checkpoint
from publisher.families.components import NETWORK_OF

_GRAPH, _ABSENT = ["diffusers", "OnnxRuntimeModel"], [None, None]


def _json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def component_config(component: str, class_name: str, config: dict[str, Any]) -> bytes:
    config = only(NETWORKS[NETWORK_OF[component]], config)
    if "model_type" in config:
        return _json(config | {"architectures": [class_name]})
    if "force_upcast" in config:
        # The graph is safe as it is, and optimum cannot upcast a session.
        config["force_upcast"] = False
    return _json(config | {"_class_name": class_name})


def _has(index: dict[str, Any], name: str) -> bool:
    return isinstance(index.get(name), list) and index[name] != _ABSENT


def left_out(checkpoint: Checkpoint, components: Collection[str]) -> tuple[str, ...]:
    index = checkpoint.index or {"vae": _GRAPH}
    return tuple(
        name for name, network in NETWORK_OF.items() if _has(index, network) and name not in components
    )


def pipeline_files(checkpoint: Checkpoint, components: Collection[str]) -> dict[str, bytes]:
    """A lone VAE is no pipeline, and has no model_index.json."""
    files = {path: public_file(path, data) for path, data in checkpoint.files.items()}
    if checkpoint.index is None:
        return files
    index = only(INDEX, checkpoint.index)
    for name, network in NETWORK_OF.items():
        if name in components:
            index[name] = _GRAPH
        elif network in checkpoint.index:
            index[name] = _ABSENT
    index.pop("vae", None)
    if "XL" not in index["_class_name"]:
        index["requires_safety_checker"] = "safety_checker" in components
        if "safety_checker" not in components:
            index["safety_checker"] = index["feature_extractor"] = _ABSENT
            files = {path: data for path, data in files.items() if not path.startswith("feature_extractor/")}
    return files | {"model_index.json": _json(index)}
