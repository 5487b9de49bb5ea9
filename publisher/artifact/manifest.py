"""manifest.json: what an artifact holds, where it came from and how it was checked.

A newer publisher may have written it. So these records take any word where a recipe has a fixed choice, and
keep the fields that they do not know.
"""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from publisher.errors import PublisherError
from publisher.families.slots import SLOTS

FORMAT_VERSION = 1
# The fields that a manifest takes from its recipe as they are, and that no graph depends on.
STATED_FIELDS = {"license", "license_name", "license_link", "base_model"}
# For each format that this version can run, the graph's name in a component's folder.
GRAPH_FILES = {"onnx": "model.onnx", "openvino": "openvino_model.xml"}


class Record(BaseModel):
    """A stored document or a part of one. Unknown fields are kept in `model_extra`, and written back."""

    model_config = ConfigDict(frozen=True, extra="allow")


class RecipeRecord(Record):
    """The open record of one of a recipe's closed types, which is accepted in its place."""

    @classmethod
    def of(cls, resolved: BaseModel) -> Self:
        """Record a value of the recipe."""
        return cls.model_validate(resolved)

    @model_validator(mode="before")
    @classmethod
    def _from_recipe(cls, value: Any) -> Any:
        """Take the fields that the record declares, and any further one that is not at its default.

        So a setting that recipes gain appears only in the variants that use it. Version 0.1.0 refuses a
        variant with a field that it does not know, and `pull --auto` passes over one.
        """
        if not isinstance(value, BaseModel) or isinstance(value, cls):
            return value
        declared = value.model_dump(mode="json", include=set(cls.model_fields))
        return value.model_dump(mode="json", exclude_defaults=True) | declared


class VariantRecord(RecipeRecord):
    """How the graphs were made. The fields mean what they do in a recipe's `Variant`."""

    precision: str = "fp32"
    target: str = "cpu"
    opset: int = 17
    format: str = "onnx"
    size: tuple[int, int] | None = None
    batch: int | None = None
    precisions: dict[str, str] = {}
    fp32_io: bool = False
    keep_fp32: tuple[str, ...] = ()

    @property
    def further_settings(self) -> dict[str, Any]:
        """The fields that are set and are not declared above."""
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    @property
    def graph_file(self) -> str:
        """The graph's name in each component's folder."""
        if self.format not in GRAPH_FILES:
            raise PublisherError(f"The format {self.format!r} needs a newer publisher.")
        return GRAPH_FILES[self.format]


class SamplingRecord(RecipeRecord):
    """How a model is meant to be sampled. The fields mean what they do in a recipe's `Sampling`."""

    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    size: tuple[int, int] | None = None
    spacing: str | None = None
    sigmas: str | None = None


class SampleSettingsRecord(RecipeRecord):
    """What a card's picture was drawn from. The fields mean what they do in a recipe's `Sample`."""

    prompt: str = ""
    seed: int = 0
    steps: int | None = None
    size: tuple[int, int] | None = None
    image_sha256: str | None = None


class FileEntry(Record):
    """A file's content. Entries are equal if these three fields are, whatever a newer publisher has added."""

    size: int
    sha256: str
    xxh3: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileEntry) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    @property
    def _content(self) -> tuple[int, str, str]:
        return self.size, self.sha256, self.xxh3


class Origin(Record):
    """An input, pinned. It holds no local path and no credentials.

    `kind` is `repo`, `url` or `path`, and `name` then a Hub id, a URL, or the last part of a local path.
    `fingerprint` changes when the content can.
    """

    kind: str
    name: str
    fingerprint: str
    revision: str | None = None
    file: str | None = None
    sha256: str | None = None


class AppliedLora(Record):
    origin: Origin
    scale: float


class AppliedEmbedding(Record):
    origin: Origin
    token: str | None = None


class Lineage(Record):
    """Every input and every change on the way. Known without a download of weights and without torch."""

    source: Origin
    family: str | None = None
    config: Origin | None = None
    ema: bool = False
    prediction_type: str | None = None
    zero_terminal_snr: bool | None = None
    unet: Origin | None = None
    transformer: Origin | None = None
    text_encoder: Origin | None = None
    text_encoder_2: Origin | None = None
    text_encoder_3: Origin | None = None
    vae: Origin | None = None
    controlnets: dict[str, Origin] = {}
    loras: tuple[AppliedLora, ...] = ()
    embeddings: tuple[AppliedEmbedding, ...] = ()
    clip_skip: int | None = None
    scheduler: str | None = None
    sampling: SamplingRecord = SamplingRecord()
    components: tuple[str, ...] | None = None
    safety_checker: bool = True

    @property
    def swaps(self) -> dict[str, Origin]:
        """The networks that replace the source's own, by slot."""
        return {name: swap for name in SLOTS if isinstance(swap := getattr(self, name, None), Origin)}


class Port(Record):
    """An input or output of a graph. `dtype` is numpy's name; a dimension is a number or an expression."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @property
    def is_whole_timestep(self) -> bool:
        return self.name == "timestep" and self.dtype == "int64"


class CheckResult(Record):
    """`native` is false where the graph ran on the CPU in place of its target, fused operators expanded.

    `relative_error` is that of the graph as it runs, and `unrounded_error` that of the same graph with
    nothing rounded. `projected_activation` is the largest fp16 value to expect in pictures of
    `projected_side` pixels. `fp16_sums_error` is the error to expect where matrix products add up in fp16.

    With weights in blocks, both errors are against the source with the same rounded weights, and `loss` is
    the error of the graph as it runs against the source itself.
    """

    provider: str
    native: bool
    runtime: str
    cases: tuple[str, ...]
    relative_error: float
    tolerance: float
    unrounded_error: float | None = None
    fp16_sums_error: float | None = None
    peak_activation: float | None = None
    projected_activation: float | None = None
    projected_side: int | None = None
    psnr: float | None = None
    loss: float | None = None
    loss_limit: float | None = None


class ComponentRecord(Record):
    """`safeguards` are sentences for the card on what keeps a reduced precision safe.

    `weights` names the format of weights that are stored in blocks.
    """

    precision: str
    weights: str | None = None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    fused: dict[str, int] = {}
    safeguards: tuple[str, ...] = ()
    check: CheckResult | None = None


class DrawingResult(Record):
    """The checks' picture from the whole pipeline, held against diffusers'. `least_psnr` is the limit."""

    size: tuple[int, int]
    steps: int
    psnr: float
    least_psnr: float
    ran_on: str


class SampleRecord(Record):
    """Pictures among the manifest's `card_files`. `ran_on` says where the first was made."""

    sample: SampleSettingsRecord
    picture: str
    reference: str
    psnr: float
    ran_on: str | None = None
    original: str | None = None


class Manifest(Record):
    """The description of one artifact.

    `files` is the payload, which SHA256SUMS lists and `digest` (`sha256:...`) names.
    `card_files` are the pictures that the card shows. `pipeline` is the diffusers class, None for a lone VAE.
    `gated` are the sources that were gated on the Hub, and None if it could not be asked.
    `left_out` names the components that the source has and the artifact lacks.
    `repacked` graphs are someone else's export, with its limits on sizes.
    `scheduler` and `sampling` are what the artifact draws with, and `tokens` its textual inversions.
    `notes` are sentences on what the build took from the source's own metadata, or repaired.
    `license_file` is the path of the recipe's own. `samples_key` names what the samples were asked to be.
    """

    format_version: int = FORMAT_VERSION
    name: str
    tag: str
    license: str
    license_name: str | None = None
    license_link: str | None = None
    license_file: str | None = None
    base_model: tuple[str, ...] = ()
    gated: tuple[str, ...] | None = None
    digest: str
    build_key: str
    family: str | None
    pipeline: str | None
    variant: VariantRecord
    lineage: Lineage
    tools: dict[str, str]
    check: str
    minimum_onnxruntime: str | None
    components: dict[str, ComponentRecord]
    left_out: tuple[str, ...] = ()
    repacked: bool = False
    scheduler: str | None = None
    scheduler_class: str | None = None
    sampling: SamplingRecord = SamplingRecord()
    tokens: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    drawing: DrawingResult | None = None
    controlled_drawing: DrawingResult | None = None
    samples: tuple[SampleRecord, ...] = ()
    samples_key: str | None = None
    files: dict[str, FileEntry]
    card_files: dict[str, FileEntry] = {}
