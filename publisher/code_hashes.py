"""Hashes of publisher's own code: of all that builds, and of just the parts that one variant uses."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import xxhash

_PACKAGE = Path(__file__).parent
# A comment, a docstring or an empty line. A test holds what this leaves against Python's own parser.
_PROSE = re.compile(r'^[ \t]*(#.*|"""(?:(?!""")[\s\S])*""")?\n|  # [^"\'\n]*$', re.MULTILINE)

# What every variant uses. Each entry is a file's or a folder's path, without `.py`.
_ALWAYS = (
    *("builder", "checkpoint", "graph", "networks", "schedulers", "template", "weights"),
    *("families/components", "families/family", "families/known", "families/slots", "targets/target"),
    *("sources/changes", "sources/formats", "sources/opening"),
    *("sources/locations/archives", "sources/locations/model_files"),
)
# What only some variants use, even where it lies inside an entry above. So do the networks' own folders.
FEATURES = {
    "blocks": (
        *("quantization/block_choice", "graph/block_templates", "graph/passes/block_conversion"),
        *("weights/block_grid", "weights/block_layouts", "weights/tracing_back"),
        *("builder/openvino_blocks", "targets/block_forms"),
    ),
    "checks": ("checks", "inspection", "runtime", "builder/drawing_check", "builder/widening"),
    "controlnets": ("sources/changes/controlnets",),
    "embeddings": ("sources/changes/embeddings", "sources/formats/embedding_file"),
    "int8": ("quantization", "graph/passes/int8_conversion", "weights/int8_grid"),
    "loras": (
        "sources/changes/lora",
        "sources/changes/lora_targets",
        "sources/formats/lora_file",
        "sources/formats/lora_updates",
    ),
    "onnx": (
        *("builder/exports", "artifact/onnx_outline", "builder/repacking", "checks", "runtime"),
        *("sources/formats/onnx_export", "sources/formats/onnx_pipeline"),
    ),
    "openvino": ("builder/openvino_ir", "builder/openvino_precision", "builder/openvino_tokenizer"),
    "samples": ("builder/samples",),
}
_TRACING = ("checkpoint", "graph", "networks", "precisions", "targets", "template")


def without_prose(source: str) -> str:
    return _PROSE.sub("", source)


@functools.cache
def _files(entry: str) -> frozenset[Path]:
    return frozenset([*_PACKAGE.glob(f"{entry}/**/*.py"), *_PACKAGE.glob(f"{entry}.py")])


def _all_files(entries: Iterable[str]) -> frozenset[Path]:
    return frozenset().union(*map(_files, entries))


@functools.cache
def _code(file: Path) -> bytes:
    """Read as text, so that a checkout with CRLF gives the same."""
    return without_prose(file.read_text("utf-8")).encode()


@functools.cache
def _hash(files: frozenset[Path]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(map(_code, sorted(files, key=Path.as_posix))))


@functools.cache
def _network_files(folder: str) -> frozenset[Path]:
    """With those of the networks that it takes code from."""
    own = _files(f"networks/{folder}")
    named = {
        name.decode() for file in own for name in re.findall(rb"from publisher\.networks\.(\w+)", _code(file))
    }
    return own.union(*(_network_files(other) for other in named - {folder} if other in _network_folders()))


@functools.cache
def _network_folders() -> frozenset[str]:
    return frozenset(file.parent.name for file in _PACKAGE.glob("networks/*/declaration.py"))


def files_used(parts: Iterable[str]) -> frozenset[Path]:
    """The files of a variant that uses these features and networks' folders."""
    parts, folders = set(parts), _network_folders()
    optional = _all_files(
        [*(entry for each in FEATURES.values() for entry in each), *(f"networks/{each}" for each in folders)]
    )
    features = _all_files(entry for name in parts & FEATURES.keys() for entry in FEATURES[name])
    return (_all_files(_ALWAYS) - optional).union(features, *map(_network_files, parts & folders))


@functools.cache
def code_used(parts: frozenset[str]) -> str:
    return _hash(files_used(parts))


def all_build_code() -> str:
    """For the cache's keys, where making an entry again costs only time on this machine."""
    return _hash(files_used([*FEATURES, *_network_folders()]) | _all_files(("families", *_TRACING)))


def tracing_code() -> str:
    """Of all that a template depends on."""
    return _hash(_all_files(_TRACING))
