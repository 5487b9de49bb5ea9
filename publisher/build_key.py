"""Whether to build: a name for all that a variant's bytes depend on, known with no download and no torch."""

import json
from collections.abc import Collection, Iterable
from dataclasses import is_dataclass

from publisher.artifact.manifest import Lineage
from publisher.cache import key_of
from publisher.code_hashes import code_used
from publisher.errors import require_extra
from publisher.families.known import FAMILIES
from publisher.precisions import PRECISIONS, WEIGHT_FORMATS
from publisher.recipe.spec import CheckLevel, Recipe, Variant
from publisher.runtime.sessions import installed_version
from publisher.targets.block_forms import BLOCK_FORMS
from publisher.targets.providers import TARGETS

_TOOLS = ("publisher", "torch", "diffusers", "transformers", "tokenizers", "numpy", "onnx", "onnx-ir")
OPENVINO_TOOLS = ("openvino", "openvino-tokenizers")
# Each of these installs the one `onnxruntime` module.
_RUNTIMES = tuple(
    dict.fromkeys(
        package
        for each in TARGETS.values()
        if (package := each.older_package if each.is_plugin else each.package)
    )
)


def _version(package: str) -> str | None:
    """A CPU and a CUDA build of torch describe the same modules."""
    return (installed_version(package) or "").partition("+")[0] or None


def tool_versions(*more: str) -> dict[str, str]:
    return {package: version for package in (*_TOOLS, *more) if (version := _version(package))}


def require_tools(recipe: Recipe, tags: Iterable[str]) -> None:
    """Those that build these variants, and whose versions are part of their build keys."""
    require_extra("build", "torch", "diffusers", "transformers", "onnx", "onnx_ir", "onnxruntime")
    if any(recipe.variants[tag].format == "openvino" for tag in tags):
        require_extra("openvino", "openvino", "openvino_tokenizers")


def tools_for(recipe: Recipe, tag: str) -> dict[str, str]:
    """With onnxruntime, so that a new one checks each variant again."""
    runtime = next(({"onnxruntime": version} for version in map(_version, _RUNTIMES) if version), {})
    return tool_versions(*(OPENVINO_TOOLS if recipe.variants[tag].format == "openvino" else ())) | runtime


def _features(recipe: Recipe, variant: Variant, check: CheckLevel) -> set[str]:
    """The entries of `code_hashes.FEATURES` that the recipe alone shows to be used."""
    is_calibrated = any(
        PRECISIONS[name].is_calibrated for name in (variant.precision, *variant.precisions.values())
    )
    used = {
        "checks": check != "none" or is_calibrated,
        "controlnets": recipe.controlnets,
        # A LoRA can bring its own embeddings.
        "embeddings": recipe.embeddings or recipe.loras,
        "blocks": variant.weights,
        "int8": is_calibrated,
        "loras": recipe.loras,
        "openvino": variant.format == "openvino",
    }
    return {name for name, is_used in used.items() if is_used}


def key_parts(
    recipe: Recipe, tag: str, lineage: Lineage, check: CheckLevel, source_parts: Collection[str]
) -> dict[str, object]:
    """All that the key is made from. The check level counts because a check can move modules to fp32."""
    variant = recipe.variants[tag]
    usual = PRECISIONS[variant.precision].fallback or "fp32"
    narrowed = ["bf16"] if variant.format == "openvino" else []
    precisions = sorted({"fp32", usual, *narrowed, variant.precision, *variant.precisions.values()})
    families = [FAMILIES[name] for name in source_parts if name in FAMILIES]
    data: list[object] = [TARGETS[variant.target], *map(PRECISIONS.get, precisions), *families]
    if variant.weights:
        data += [BLOCK_FORMS[variant.target], *WEIGHT_FORMATS.values()]
    return {
        "variant": variant.model_dump(mode="json"),
        "inputs": lineage.model_dump(mode="json"),
        "settings": recipe.model_dump(
            mode="json", include={"shard_size", "calibration_prompts", "license_file"}
        ),
        "check": check,
        "tools": tools_for(recipe, tag),
        "code": [
            code_used(frozenset({*source_parts, *_features(recipe, variant, check)})),
            # Sets and ranges are what JSON cannot hold.
            json.dumps(data, default=lambda each: vars(each) if is_dataclass(each) else sorted(each)),
        ],
    }


def build_key(
    recipe: Recipe, tag: str, lineage: Lineage, check: CheckLevel, source_parts: Collection[str]
) -> str:
    """A hash, and then `source_parts`: the family, its networks' folders, and `onnx` for an export.

    Only opening the source shows those. Equal inputs have equal ones, so a plan takes them from the old key.
    """
    parts = sorted(source_parts)
    return "+".join([key_of(key_parts(recipe, tag, lineage, check, parts)), *parts])


def samples_key(recipe: Recipe) -> str | None:
    """A name for what the card's pictures depend on beyond the build key. None if the recipe has none."""
    asked = [sample.model_dump(mode="json") for sample in recipe.samples]
    return key_of(asked, code_used(frozenset({"samples"}))) if asked else None


def source_parts_of(key: str) -> list[str]:
    return key.split("+")[1:]


def is_current(key: str, recipe: Recipe, tag: str, lineage: Lineage, check: CheckLevel) -> bool:
    """Whether a build would give this key again."""
    return key == build_key(recipe, tag, lineage, check, source_parts_of(key))
