"""A source as the build sees it, whatever files it came from: configs, and tensors not yet read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

SCHEDULER_FILE = "scheduler/scheduler_config.json"


@dataclass(frozen=True)
class StoredTensor:
    """`read` gives a new C-contiguous array each time, in any float type, and is safe across threads."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Network:
    """One diffusers or transformers model.

    Tensors have the names of a current diffusers folder: `text_model.*` for CLIP,
    `vision_model.vision_model.*` in the safety checker, `to_q` and so on in the VAE.
    `fingerprint` changes whenever any tensor's value could.
    """

    class_name: str
    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor]
    fingerprint: str


@dataclass(frozen=True)
class Checkpoint:
    """`networks` is keyed by the values of `families.NETWORK_OF`.

    `index` is diffusers' model_index.json, and None for a lone VAE. `files` holds what an artifact carries
    as it is, by relative path: scheduler/, tokenizer*/, feature_extractor/ and the licence.
    `family` is a key of `families.FAMILIES`, where the architecture is one of them.
    """

    networks: dict[str, Network]
    index: dict[str, Any] | None
    files: dict[str, bytes]
    family: str | None
