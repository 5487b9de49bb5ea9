"""A source as the build sees it, whatever files it came from: configs, and tensors not yet read."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from publisher.families.components import components_for, network_of, role_of
from publisher.families.slots import Role
from publisher.recipe.spec import Sampling
from publisher.schedulers import is_edm

if TYPE_CHECKING:
    from numpy.typing import NDArray

SCHEDULER_FILE = "scheduler/scheduler_config.json"
SAMPLING_FILE = "sampling.json"


@dataclass(frozen=True)
class StoredTensor:
    """`read` gives a new C-contiguous array each time, in any float type, and is safe across threads.

    `map`, where a tensor lies in its file as it is used or transposed, gives it with no copy and no check.
    `rows`, where a file allows it, gives the rows from a start to a stop, as a tensor that reads no others.
    """

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    map: Callable[[], NDArray[Any]] | None = None
    rows: Callable[[int, int], StoredTensor] | None = None


Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class Geometry:
    """What a graph must know of the networks around it, from their configs, whether they are built or not.

    `prompt_length` is the tokens that CLIP reads, and `long_prompt_length` those that T5 or Qwen3 is given;
    each is 0 in a pipeline that has no such encoder.
    `pooled_width` is that of the prompt's pooled embedding, where the denoiser takes one. `rows_per_picture`
    counts the passes of one guided step, which run as one batch. A lone VAE has only the first field.
    """

    pixels_per_latent: int
    prompt_length: int = 0
    reads_hidden_states: bool = False
    pooled_width: int | None = None
    rows_per_picture: int = 0
    long_prompt_length: int = 0


@dataclass(frozen=True)
class Network:
    """One diffusers or transformers model.

    Tensors have the names of a current diffusers folder: `text_model.*` for CLIP,
    `vision_model.vision_model.*` in the safety checker, `to_q` and so on in the VAE.
    `fingerprint` changes whenever any tensor's value could. `lacks` are the roles for which the source has
    no weights, as where an export holds only one half of the VAE.
    """

    class_name: str
    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor]
    fingerprint: str
    lacks: tuple[Role, ...] = ()


@dataclass(frozen=True)
class Checkpoint:
    """`networks` has those that are to be built, by the name of their slot.

    `index` is diffusers' model_index.json, and None for a lone VAE. `files` holds what an artifact carries
    as it is, by relative path: scheduler/, tokenizer*/, feature_extractor/ and the licence.
    `family` is a key of `families.known.FAMILIES`, where the architecture is one of them.

    `originals` are the source's own tokenizer and scheduler files, for diffusers to load as the checks'
    reference. They lack the scheduler if it was changed or repaired. `added_tokens` has, for each tokenizer,
    the tokens that the recipe adds to those files. `tokens` are the words of all textual inversions. `notes`
    are sentences for the card on what was taken from the source's metadata, or repaired. `is_export` says
    that the source is an ONNX pipeline.
    """

    networks: dict[str, Network]
    index: dict[str, Any] | None
    files: dict[str, bytes]
    family: str | None
    geometry: Geometry
    sampling: Sampling = field(default_factory=Sampling)
    originals: dict[str, bytes] = field(default_factory=dict)
    added_tokens: dict[str, list[str]] = field(default_factory=dict)
    tokens: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    is_export: bool = False

    @property
    def is_edm(self) -> bool:
        """Whether its scheduler gives noise levels in place of timesteps."""
        return is_edm(json.loads(self.files.get(SCHEDULER_FILE, b"{}")))

    @property
    def components(self) -> list[str]:
        """The graphs that can be made from its networks, in the order in which they are built."""
        names = components_for(self.networks)
        return [name for name in names if role_of(name) not in self.networks[network_of(name)].lacks]
