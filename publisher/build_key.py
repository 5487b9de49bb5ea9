"""Whether to build: a name for all that a variant's bytes depend on, known with no download and no torch."""

import functools
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import xxhash

from publisher.artifact.manifest import Lineage
from publisher.cache import key_of
from publisher.errors import require_extra
from publisher.recipe.spec import CheckLevel, Recipe
from publisher.targets.providers import TARGETS

_PACKAGE = Path(__file__).parent
_TOOLS = ("publisher", "torch", "diffusers", "transformers", "tokenizers", "numpy", "onnx", "onnx-ir")
GRAPH_CODE = ("architectures.py", "template.py", "graph", "targets")
BUILD_CODE = (
    *GRAPH_CODE,
    "families",
    "schedulers.py",
    "builder",
    "checks",
    "quantization",
    "inspection",
    "runtime",
    "sources",
    "weights",
)
# Each of these installs the one `onnxruntime` module.
_RUNTIMES = tuple(
    dict.fromkeys(target.package for target in TARGETS.values() if "-ep-" not in target.package)
)


@functools.cache
def code_hash(*parts: str) -> str:
    """Of these modules and packages. Read as text, so that a checkout with CRLF gives the same hash."""
    files = sorted(path for part in parts for path in (*_PACKAGE.glob(f"{part}/**/*.py"), _PACKAGE / part))
    return xxhash.xxh3_128_hexdigest(
        "".join(path.read_text("utf-8") for path in files if path.is_file()).encode()
    )


@functools.cache
def _version(package: str) -> str | None:
    try:
        # A CPU and a CUDA build of torch describe the same modules.
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def tool_versions(*more: str) -> dict[str, str]:
    return {package: version for package in (*_TOOLS, *more) if (version := _version(package))}


def require_tools(recipe: Recipe, tags: Iterable[str]) -> None:
    """Those that build these variants, and whose versions are part of their build keys."""
    require_extra("build", "torch", "diffusers", "transformers", "onnx", "onnx_ir", "onnxruntime")
    if any(recipe.variants[tag].format == "openvino" for tag in tags):
        require_extra("openvino", "openvino")


def tools_for(recipe: Recipe, tag: str) -> dict[str, str]:
    """With onnxruntime, so that a new one checks each variant again."""
    runtime = next(({"onnxruntime": version} for version in map(_version, _RUNTIMES) if version), {})
    return tool_versions(*(["openvino"] if recipe.variants[tag].format == "openvino" else [])) | runtime


def key_parts(recipe: Recipe, tag: str, lineage: Lineage, check: CheckLevel) -> dict[str, object]:
    """The check level counts because a check can move modules to fp32, and is part of what is published."""
    return {
        "variant": recipe.variants[tag].model_dump(mode="json"),
        "inputs": lineage.model_dump(mode="json"),
        "settings": recipe.model_dump(mode="json", include={"shard_size", "calibration_prompts", "samples"}),
        "check": check,
        "tools": tools_for(recipe, tag),
        "code": code_hash(*BUILD_CODE),
    }


def build_key(recipe: Recipe, tag: str, lineage: Lineage, check: CheckLevel) -> str:
    return key_of(key_parts(recipe, tag, lineage, check))
