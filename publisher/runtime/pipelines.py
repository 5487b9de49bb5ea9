"""diffusers' own pipelines, put together from an artifact's small files and its components."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import transformers

from publisher.artifact.manifest import Manifest
from publisher.artifact.tasks import PIPELINE_INFIXES, Task, is_xl
from publisher.errors import PublisherError
from publisher.recipe.vocabulary import SCHEDULERS
from publisher.runtime import modules
from publisher.runtime.components import Component


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _pipeline_class(name: str) -> Any:
    # The import warns that torchvision is absent, which nothing here uses.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        return getattr(diffusers, name)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _scheduler(folder: Path, class_name: str | None) -> Any:
    config = _read_json(folder / "scheduler" / "scheduler_config.json")
    class_name = class_name or str(config.get("_class_name"))
    scheduler_class = getattr(diffusers, class_name, None) if class_name.endswith("Scheduler") else None
    if scheduler_class is None:
        raise PublisherError(
            f"diffusers has no scheduler {class_name}. Choose one of: {', '.join(SCHEDULERS)}."
        )
    return scheduler_class.from_config(config)


def graph_modules(folder: Path, components: Mapping[str, Component]) -> dict[str, Any]:
    """The components as modules, under the names that a pipeline gives them."""

    def config(name: str) -> dict[str, Any]:
        return _read_json(folder / name / "config.json")

    networks: dict[str, Any] = {
        name: modules.TextEncoder(config(name), components[name])
        for name in ("text_encoder", "text_encoder_2")
        if name in components
    }
    if "unet" in components:
        networks["unet"] = modules.Unet(config("unet"), components["unet"])
    if halves := {name: components[name] for name in ("vae_encoder", "vae_decoder") if name in components}:
        networks["vae"] = modules.Vae(config(next(iter(halves))), **halves)
    if "safety_checker" in components:
        networks["safety_checker"] = modules.SafetyChecker(components["safety_checker"])
    return networks


def assemble(
    folder: Path, manifest: Manifest, networks: Mapping[str, Any], task: Task, scheduler: str | None = None
) -> Any:
    """`networks` are from `graph_modules`, or torch's own. `scheduler` is a class name."""
    family = "StableDiffusionXL" if is_xl(manifest) else "StableDiffusion"
    pipeline_class = _pipeline_class(f"{family}{PIPELINE_INFIXES[task]}Pipeline")
    index = _read_json(folder / "model_index.json")
    flags = ("force_zeros_for_empty_prompt", "requires_aesthetics_score")
    parts = {
        **networks,
        **{flag: index[flag] for flag in flags if flag in index},
        "scheduler": _scheduler(folder, scheduler),
        "requires_safety_checker": "safety_checker" in networks,
    }
    for encoder, tokenizer in (("text_encoder", "tokenizer"), ("text_encoder_2", "tokenizer_2")):
        if encoder in networks:
            parts[tokenizer] = transformers.CLIPTokenizer.from_pretrained(folder / tokenizer)
    if "safety_checker" in networks:
        config = _read_json(folder / "feature_extractor" / "preprocessor_config.json")
        parts["feature_extractor"] = transformers.CLIPImageProcessorPil.from_dict(config)
    return pipeline_class(
        **{
            name: parts.get(name)
            for name, parameter in inspect.signature(pipeline_class).parameters.items()
            if name in parts or parameter.default is parameter.empty
        }
    )
