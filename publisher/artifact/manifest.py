"""manifest.json: what an artifact holds, where it came from and how it was checked."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from publisher.recipe.spec import CheckLevel, Precision, Sample, Sampling, Variant

FORMAT_VERSION = 1
# The fields that a manifest takes from its recipe as they are, and that no graph depends on.
LICENSE_FIELDS = {"license", "license_name", "license_link"}


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class FileEntry(Record):
    size: int
    sha256: str
    xxh3: str


class Origin(Record):
    """An input, pinned. It holds no local path and no credentials.

    `name` is a Hub id, a URL, or the last part of a local path. `fingerprint` changes when the content can.
    """

    kind: Literal["repo", "path", "url"]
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
    vae: Origin | None = None
    loras: tuple[AppliedLora, ...] = ()
    embeddings: tuple[AppliedEmbedding, ...] = ()
    clip_skip: int | None = None
    scheduler: str | None = None
    sampling: Sampling = Sampling()
    components: tuple[str, ...] | None = None
    safety_checker: bool = True


class Port(Record):
    """An input or output of a graph. `dtype` is numpy's name; a dimension is a number or an expression."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class CheckResult(Record):
    """`native` is false where the graph ran on the CPU in place of its target, fused operators expanded.

    `relative_error` is that of the graph as it runs, and `unrounded_error` that of the same graph with
    nothing rounded. `projected_activation` is the largest fp16 value to expect in pictures of
    `projected_side` pixels.
    """

    provider: str
    native: bool
    runtime: str
    cases: tuple[str, ...]
    relative_error: float
    tolerance: float
    unrounded_error: float | None = None
    peak_activation: float | None = None
    projected_activation: float | None = None
    projected_side: int | None = None
    psnr: float | None = None


class ComponentRecord(Record):
    """`safeguards` are sentences for the card on what keeps a reduced precision safe."""

    precision: Precision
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

    sample: Sample
    picture: str
    reference: str
    psnr: float
    ran_on: str | None = None
    original: str | None = None


class Manifest(Record):
    """`files` is the payload, which SHA256SUMS lists and `digest` (`sha256:...`) names.

    `card_files` are the pictures that the card shows. `pipeline` is the diffusers class, None for a lone VAE.
    `left_out` names the components that the source has and the artifact lacks.
    `repacked` graphs are someone else's export, with its limits on sizes.
    `scheduler` and `sampling` are what the artifact draws with, and `tokens` its textual inversions.
    `notes` are sentences on what the build took from the source's own metadata, or repaired.
    """

    format_version: int = FORMAT_VERSION
    name: str
    tag: str
    license: str
    license_name: str | None = None
    license_link: str | None = None
    digest: str
    build_key: str
    family: str | None
    pipeline: str | None
    variant: Variant
    lineage: Lineage
    tools: dict[str, str]
    check: CheckLevel
    minimum_onnxruntime: str | None
    components: dict[str, ComponentRecord]
    left_out: tuple[str, ...] = ()
    repacked: bool = False
    scheduler: str | None = None
    scheduler_class: str | None = None
    sampling: Sampling = Sampling()
    tokens: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    drawing: DrawingResult | None = None
    samples: tuple[SampleRecord, ...] = ()
    files: dict[str, FileEntry]
    card_files: dict[str, FileEntry] = {}
