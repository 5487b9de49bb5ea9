"""A recipe as written. The docstrings are what an editor shows through the JSON Schema."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from publisher import schedulers
from publisher.families.slots import CONTROLNETS
from publisher.recipe import fields, spec
from publisher.recipe.document import KeyPath
from publisher.recipe.fields import Several, graphs_of
from publisher.recipe.names import DEFAULT_ALIAS
from publisher.recipe.validation import PlacedProblem, WrittenMapping
from publisher.recipe.variants import MAX_VARIANTS, Matrix, VariantSettings, WrittenVariant

Prompt = Annotated[str, Field(max_length=2000)]


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _license_file(path: Path) -> spec.LicenseFile:
    suffix = path.suffix.lower() if path.suffix.lower() in fields.LICENSE_SUFFIXES else ""
    return spec.LicenseFile(path=path, name=f"LICENSE{suffix}", sha256=_sha256_of(path))


class WrittenLocation(WrittenMapping):
    repo: fields.Repo | None = None
    """A Hub repository, such as stabilityai/sdxl-vae."""
    revision: fields.Revision | None = None
    """A commit, branch or tag of `repo`. A commit needs no request to plan. Default: main."""
    file: fields.FileInRepo | None = None
    """A file or folder inside `repo`."""
    path: fields.ExistingPath | None = None
    """A local file or folder, relative to the recipe."""
    url: fields.Url | None = None
    """An https link; needs `sha256`."""
    sha256: fields.Sha256 | None = None
    """The file's SHA-256, which is verified."""

    def conflicts(self) -> Iterator[PlacedProblem]:
        given = [kind for kind in ("repo", "path", "url") if getattr(self, kind)]
        if len(given) != 1:
            yield (
                (),
                "needs exactly one of repo, path and url"
                + (f"; it has {', '.join(given)}." if given else "."),
            )
        for dependent in ("revision", "file"):
            if given and getattr(self, dependent) and not self.repo:
                yield (dependent,), f"goes with `repo`, not with `{given[0]}`."
        if self.url and not self.sha256:
            yield ("url",), "needs `sha256` beside it, since what a link serves can change."
        if self.sha256 and self.repo and not self.file:
            yield (
                ("sha256",),
                "is the hash of one file: name it in `file`, or pin the repository by `revision`.",
            )


class WrittenSource(WrittenLocation):
    family: fields.FamilyName | None = None
    """The architecture of a single file, where its tensors cannot tell."""
    config: fields.ExistingFolder | None = None
    """A diffusers folder with the configs and tokenizers for a single file, and any network that it lacks."""
    ema: bool = False
    """Use a single file's EMA weights."""
    prediction_type: fields.PredictionChoice | None = None
    """What the UNet was trained to predict. It overrules a file's metadata."""
    zero_terminal_snr: bool | None = None
    """Whether the UNet was trained with zero terminal SNR. It overrules a file's metadata."""


class WrittenLora(WrittenLocation):
    scale: float = Field(1.0, allow_inf_nan=False, ge=-100, le=100)
    """The LoRA's strength."""


class WrittenEmbedding(WrittenLocation):
    token: fields.Token | None = None
    """The word that stands for it in a prompt. Default: the one in the file, or else the file's name."""


class WrittenSampling(WrittenMapping):
    """What `generate`, `load_pipeline`, the samples and the card's snippets use unless told otherwise."""

    steps: int | None = Field(None, ge=1, le=500)
    """Denoising steps."""
    guidance: float | None = Field(None, allow_inf_nan=False, ge=0, le=100)
    """The guidance scale. 0 and 1 turn guidance off."""
    negative_prompt: Prompt | None = None
    """What to keep out of the picture."""
    size: fields.PictureSize | None = None
    """The picture's WIDTHxHEIGHT, where the variant fixes none."""
    spacing: fields.SpacingChoice | None = None
    """Which timesteps the steps fall on. Models that take a few steps need `trailing`."""
    sigmas: fields.SigmasChoice | None = None
    """How the noise levels of the steps are spread."""


class WrittenSample(WrittenMapping):
    prompt: Prompt = ""
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int | None = Field(None, ge=1, le=500)
    """Default: the model's own, or else 20."""
    size: fields.PictureSize | None = None
    """Default: the model's own. A variant's fixed size wins."""
    image: fields.ExistingFile | None = None
    """What a VAE, a refiner or an inpainting model starts from. Default: a test pattern."""

    def resolve(self) -> spec.Sample:
        return spec.Sample(**dict(self), image_sha256=self.image and _sha256_of(Path(self.image)))


class WrittenCard(WrittenMapping):
    text: str = ""
    """Paragraphs for the top of each card, shown as plain text."""
    markdown: str = Field("", max_length=100_000)
    """Your own Markdown, which follows `text`. Its links and pictures need whole addresses."""
    template: fields.ExistingFile | None = None
    """A Jinja template for each variant's card."""
    overview_template: fields.ExistingFile | None = None
    """A Jinja template for the repository's front page."""
    tags: Several[fields.Word] = Field([], max_length=50)
    """More tags for the Hub's search."""


class WrittenRecipe(WrittenMapping):
    """One model and its variants."""

    name: fields.Name
    """The model's name, and its repository's."""
    license: fields.License
    """The Hub's id for the licence of the weights."""
    license_name: fields.LicenseName | None = None
    """With `license: other`, a short name for that licence, such as fair-ai-public-1.0-sd."""
    license_link: fields.Url | None = None
    """With `license: other`, the page that has its text."""
    license_file: fields.LicenseFile | None = None
    """A file with the licence's text, which each variant then holds as LICENSE."""
    base_model: Several[fields.Repo] = Field([], max_length=20)
    """The Hub models that it was tuned or merged from. Default: its sources on the Hub, or its family's."""
    source: WrittenSource
    """A diffusers folder or repository, a single checkpoint file, or an ONNX pipeline."""
    unet: WrittenLocation | None = None
    """A UNet to use in place of the source's."""
    transformer: WrittenLocation | None = None
    """A transformer to use in place of the source's."""
    text_encoder: WrittenLocation | None = None
    """A first text encoder to use in place of the source's: CLIP, or Qwen3."""
    text_encoder_2: WrittenLocation | None = None
    """A second text encoder to use in place of the source's: FLUX.1's T5, or the larger CLIP."""
    text_encoder_3: WrittenLocation | None = None
    """A T5 to use in place of Stable Diffusion 3's."""
    vae: WrittenLocation | None = None
    """A VAE to use in place of the source's."""
    controlnets: dict[fields.ControlName, WrittenLocation] = Field({}, max_length=32)
    """ControlNets to build beside the UNet, each under the name that `generate --control` takes."""
    loras: Several[WrittenLora] = Field([], max_length=100)
    """LoRAs to merge into the weights, in order."""
    embeddings: Several[WrittenEmbedding] = Field([], max_length=1000)
    """Textual inversions to build into the tokenizers and text encoders."""
    clip_skip: int | None = Field(None, ge=1, le=12)
    """1 is the text encoder's last layer and 2 the one before, as in AUTOMATIC1111."""
    scheduler: fields.SchedulerChoice | None = None
    """The scheduler that the artifact names. Default: the source's."""
    sampling: WrittenSampling | None = None
    components: Several[fields.ComponentChoice] | None = Field(None, min_length=1)
    """Build only these; `vae` means both halves. Default: all that the source has."""
    safety_checker: bool = True
    """Include the source's safety checker."""
    shard_size: fields.ByteCount | None = None
    """Split a component's weights into files of at most this size. Default: 20GB."""
    calibration_prompts: Several[Prompt] = Field([], max_length=1000)
    """Prompts on which int8 variants are calibrated."""
    samples: Several[WrittenSample] = Field([], max_length=16)
    """Pictures for the card, each made by the variant and by torch."""
    card: WrittenCard | None = None
    variants: dict[fields.Tag, WrittenVariant] | None = Field(None, min_length=1, max_length=MAX_VARIANTS)
    """Variants by the tag that people pull. Default, with no matrix: fp32-cpu."""
    matrix: Several[Matrix] = Field([], max_length=50)

    def _variants(self) -> Iterator[tuple[KeyPath, str, spec.Variant]]:
        """Each with the components that it asks for, or else the recipe's."""
        for tag, written in (self.variants or {}).items():
            yield ("variants", tag), tag, self._with_components(written.resolve(), written)
        for index, matrix in enumerate(self.matrix):
            for tag, variant in matrix.expand():
                yield ("matrix", index), tag, self._with_components(variant, matrix)
        if not self.matrix and not self.variants:
            yield (), "fp32-cpu", self._with_components(spec.Variant(), VariantSettings(components=None))

    def _with_components(self, variant: spec.Variant, own: VariantSettings) -> spec.Variant:
        graphs = {graph for name in own.components or self.components or () for graph in graphs_of(name)}
        has_checker = self.safety_checker if own.safety_checker is None else own.safety_checker
        return variant.model_copy(
            update={"components": tuple(sorted(graphs)) or None, "safety_checker": has_checker}
        )

    def _component_conflicts(self) -> Iterator[PlacedProblem]:
        if not self.safety_checker and "safety_checker" in (self.components or ()):
            yield ("safety_checker",), "is false, yet `components` lists it."
        if self.components and bool(self.controlnets) != (CONTROLNETS.name in self.components):
            yield ("components",), "must list `controlnets` if the recipe has any, and not otherwise."
        places: list[tuple[KeyPath, VariantSettings]] = [
            *((("variants", tag), written) for tag, written in (self.variants or {}).items()),
            *((("matrix", index), matrix) for index, matrix in enumerate(self.matrix)),
        ]
        for place, own in places:
            listed = own.components or ()
            if "safety_checker" in listed and not self._with_components(spec.Variant(), own).safety_checker:
                yield (*place, "components"), "lists `safety_checker`, which is set to false."
            if CONTROLNETS.name in listed and not self.controlnets:
                yield (*place, "components"), "lists `controlnets`, and the recipe has none."
        lists = [own.components for _, own in places]
        if self.controlnets and lists and all(each and CONTROLNETS.name not in each for each in lists):
            yield ("controlnets",), "are in no variant's `components`."

    def conflicts(self) -> Iterator[PlacedProblem]:
        if sum(matrix.count() for matrix in self.matrix) + len(self.variants or ()) > MAX_VARIANTS:
            yield ("matrix",), f"makes more than {MAX_VARIANTS} variants."
            return
        # Tags become folders, and those of Windows and macOS ignore case.
        seen: set[str] = set()
        for place, tag, _ in self._variants():
            if tag.lower() in seen:
                yield place, f"the tag {tag} is taken by another variant."
            seen.add(tag.lower())
        if not seen:
            yield ("matrix",), "excludes every combination."
        for tag, written in (self.variants or {}).items():
            yield from ((("variants", tag), text) for text in written.contradictions_of(tag))
            if tag.lower() == DEFAULT_ALIAS:
                yield ("variants", tag), "this name is kept for the alias. Name the variant for what it is."
        for name in ("license_name", "license_link"):
            if getattr(self, name) and self.license != "other":
                yield (name,), "is for a licence that the Hub has no id for. Set `license: other`."
        yield from self._component_conflicts()
        if self.unet and self.transformer:
            yield ("transformer",), "cannot stand beside `unet`: a model has one or the other."
        if self.scheduler:
            yield from _unfit_sampling(self.scheduler, spec.Sampling(**dict(self.sampling or ())))

    def resolve(self) -> spec.Recipe:
        values = {
            name: _plain(value)
            for name, value in self
            if value is not None and name not in ("variants", "matrix")
        }
        values["license_file"] = self.license_file and _license_file(Path(self.license_file))
        values["samples"] = [sample.resolve() for sample in self.samples]
        values["controlnets"] = {name: dict(location) for name, location in self.controlnets.items()}
        variants = {tag: variant for _, tag, variant in self._variants()}
        return spec.Recipe(**values | _with_shared_components(variants))


def _with_shared_components(variants: Mapping[str, spec.Variant]) -> dict[str, Any]:
    """A recipe's fields: all that any variant has, and variants that say only what they lack of that."""
    lists = [variant.components or () for variant in variants.values()]
    components = tuple(sorted(set().union(*lists))) if all(lists) else None
    has_checker = any(variant.safety_checker for variant in variants.values())
    own = {
        tag: variant.model_copy(
            update={
                "components": None if variant.components == components else variant.components,
                "safety_checker": variant.safety_checker == has_checker,
            }
        )
        for tag, variant in variants.items()
    }
    return {"components": components, "safety_checker": has_checker, "variants": own}


def _unfit_sampling(scheduler: str, sampling: spec.Sampling) -> Iterator[PlacedProblem]:
    """What the scheduler can do for no model is known before any download."""
    try:
        start = {"_class_name": "DDIMScheduler"}
        schedulers.changed(start, scheduler, spacing=sampling.spacing, sigmas=sampling.sigmas)
    except schedulers.SchedulerError as error:
        yield ("scheduler",), str(error)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return dict(value) if isinstance(value, WrittenMapping) else value
