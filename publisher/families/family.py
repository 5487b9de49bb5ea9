"""What describes a family, and the things that several families share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from publisher.families.slots import Slot

Task = Literal["text-to-image", "image-to-image", "inpainting", "editing"]
# The tasks that need a denoiser of their own, by the channels that it takes.
TASK_BY_CHANNELS: dict[int, Task] = {9: "inpainting", 8: "editing"}


@dataclass(frozen=True)
class Pipelines:
    """diffusers' pipeline classes for one way of encoding a prompt and calling a denoiser."""

    by_task: Mapping[Task, str]
    # The same with ControlNets.
    controlled: Mapping[Task, str]
    # For each of its slots, the classes that may fill it. The first is the usual one.
    classes: Mapping[str, tuple[str, ...]]
    # The text encoder without which it cannot draw.
    prompt_encoder: Slot
    hub_tag: str
    # Further classes that sources name, and that have the same parts.
    others: Mapping[str, Task] = field(default_factory=dict)
    # Whether it reads the text encoders' last hidden state but one, and a pooled embedding.
    reads_hidden_states: bool = False
    has_safety_checker: bool = False
    # Whether it applies a VAE's `latents_mean` and `latents_std`.
    normalizes_latents: bool = False
    has_refiner: bool = False
    # The tasks whose pipelines mend an old scheduler's config as they load it.
    repairs_scheduler: tuple[Task, ...] = ()
    # Whether its denoiser is a transformer that was trained by flow matching.
    matches_flow: bool = False
    # The hidden states that it reads of a language model. 0 is the embeddings, and -1 the last.
    text_layers: tuple[int, ...] = ()
    # Whether a guided step runs its two passes as one batch.
    batches_guidance: bool = True
    # The text encoders that a recipe may leave out. The pipeline then takes zeros for their states.
    optional_encoders: tuple[str, ...] = ()
    # Whether optimum-onnx has a pipeline for it.
    is_in_optimum_onnx: bool = True

    @property
    def tasks(self) -> dict[str, Task]:
        """The task of each class, which is its first if it has several."""
        return {name: task for task, name in reversed([*self.by_task.items()])} | dict(self.others)


@dataclass(frozen=True)
class LatentSpace:
    """What a denoiser and its VAE must agree on.

    VAEs of different spaces can have the same tensors. `post_quant_conv` has the weights of that layer in
    the official one, which tell them apart.
    """

    title: str
    # The official VAE.
    repo: str
    pixels_per_latent: int
    scaling_factor: float
    post_quant_conv: tuple[float, ...] = ()
    # The name of its official tiny autoencoder, and the SHA-256 of that one's weights.
    tiny: tuple[str, str] = ("", "")
    # Where it has no such layer: the SHA-256 of its official VAE's files, and the words in their usual names.
    files: tuple[str, ...] = ()
    words: tuple[str, ...] = ()


@dataclass(frozen=True)
class Architecture:
    """The families of one architecture have the same tensors, but for the denoiser's first."""

    name: str
    title: str
    pipelines: Pipelines
    latent_space: LatentSpace
    # The networks that it has, each with its usual number of parameters in millions.
    networks: Mapping[str, float]
    # The width of the text states that its denoiser takes, by which a single file is recognised.
    context_width: int
    prompt_length: int
    # The values by which a pipeline's configs are recognised; see `known.recognise`.
    marks: Mapping[str, object]
    # The text encoder's layer that it was trained on, counted from the last.
    clip_skip: int
    # The bytes of its single files, where they are not just two or four for each parameter.
    file_sizes: tuple[float, ...] = ()
    # The tokens that its pipelines give T5 or Qwen3. `prompt_length` is CLIP's, and 0 without one.
    long_prompt_length: int = 0
    # Found in the usual names of its single files. It serves only to estimate one that is not downloaded.
    name_pattern: str | None = None
    # The millions of parameters that its pipelines never read, and that are not built.
    unread: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class CardSampling:
    """The settings that a family's card gives, where its pipeline's defaults are others.

    They hold for a source whose index and scheduler have the `marks`. An undistilled model of the same
    architecture has other values there.
    """

    steps: int
    guidance: float
    marks: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Relative:
    """An official model that has a family's tensors and is sampled otherwise. Only its name tells it.

    `name_pattern` is found in that name, in lower case. `index` and `scheduler` are the fields in which its
    own small files differ from the family's.
    """

    title: str
    name_pattern: str
    index: Mapping[str, object] = field(default_factory=dict)
    scheduler: Mapping[str, object] = field(default_factory=dict)
    sampling: CardSampling | None = None


@dataclass(frozen=True)
class Family:
    """An official model, with the repository that holds its configs and tokenizer.

    `marks` tell it from the other families of its architecture, and are None if nothing does.
    `files` are the SHA-256 of its official single files.
    """

    name: str
    title: str
    architecture: Architecture
    repo: str
    revision: str
    license: str
    marks: Mapping[str, object] | None
    files: tuple[str, ...]
    # With `license: other`, the name and the page of its licence.
    license_name: str | None = None
    license_link: str | None = None
    # Whether its repository asks people to accept its terms first.
    is_gated: bool = False
    is_non_commercial: bool = False
    sampling: CardSampling | None = None
    relatives: tuple[Relative, ...] = ()
    # The tokens that its card gives T5 or Qwen3, where they are fewer than its architecture's.
    card_prompt_length: int | None = None

    @property
    def long_prompt_length(self) -> int:
        return self.card_prompt_length or self.architecture.long_prompt_length
