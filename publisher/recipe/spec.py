"""A recipe once resolved: defaults filled in, the matrix expanded, paths absolute, every value checked."""

from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from publisher.families.components import STEP_ROLES, recipe_name, role_of
from publisher.families.slots import CONTROLNETS, SLOTS
from publisher.precisions import PRECISIONS, WEIGHT_FORMATS, WeightFormat, narrowest
from publisher.schedulers import CONSISTENCY_CLASSES
from publisher.targets.block_forms import BLOCK_FORMS
from publisher.targets.providers import TARGETS

EVERY_MODULE = "*"
CheckLevel = Literal["none", "quick", "full"]
PredictionType = Literal["epsilon", "v_prediction", "sample"]
PREDICTION_TYPES: tuple[PredictionType, ...] = get_args(PredictionType)


class Resolved(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Location(Resolved):
    """Exactly one of `repo`, `path` and `url` is set. `file` is a file or folder inside `repo`."""

    repo: str | None = None
    revision: str | None = None
    file: str | None = None
    path: Path | None = None
    url: str | None = None
    sha256: str | None = None


class Source(Location):
    family: str | None = None
    config: Path | None = None
    ema: bool = False
    prediction_type: PredictionType | None = None
    zero_terminal_snr: bool | None = None


class Lora(Location):
    scale: float = 1.0


class Embedding(Location):
    token: str | None = None


class Sampling(BaseModel):
    """How a model is meant to be sampled. What is None is left to the scheduler or the pipeline."""

    model_config = ConfigDict(frozen=True)

    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    size: tuple[int, int] | None = None
    spacing: str | None = None
    sigmas: str | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` for those that are None."""
        return defaults.model_copy(update=self.given())


def few_step_sampling(scheduler_class: str, *, guidance_is_input: bool) -> Sampling:
    """What a scheduler for distilled models implies.

    Their guidance is learnt, or else an input of the UNet.
    """
    if scheduler_class not in CONSISTENCY_CLASSES:
        return Sampling()
    return Sampling(steps=4, guidance=None if guidance_is_input else 1)


class Variant(Resolved):
    """How the graphs are made. `size` is (width, height) in pixels; `batch` counts images.

    `precisions` overrides `precision` by component. `keep_fp32` holds module names or glob patterns that
    start with a component, such as `unet.conv_out`. `fp32_io` keeps float inputs and outputs in fp32.
    `weights` is the format of weights that are stored in blocks, or that format by component.
    `components` and `safety_checker` leave out some of what the recipe has, and `shard_size` overrides it.
    """

    precision: str = "fp32"
    target: str = "cpu"
    opset: int = 17
    format: Literal["onnx", "openvino"] = "onnx"
    size: tuple[int, int] | None = None
    batch: int | None = None
    precisions: dict[str, str] = {}
    fp32_io: bool = False
    keep_fp32: tuple[str, ...] = ()
    weights: str | dict[str, str] | None = None
    int64_inputs: bool = False
    components: tuple[str, ...] | None = None
    safety_checker: bool = True
    shard_size: int | None = None

    def includes(self, component: str) -> bool:
        """Whether it has this one of the recipe's components."""
        needed = {recipe_name(component), *[CONTROLNETS.name] * (role_of(component) == "controlled_denoiser")}
        is_listed = self.components is None or needed.issubset(self.components)
        return is_listed and (self.safety_checker or role_of(component) != "safety_checker")

    @property
    def narrowest_weights(self) -> WeightFormat | None:
        return narrowest(self.weights.values() if isinstance(self.weights, dict) else [self.weights])

    @property
    def rounds_activations(self) -> bool:
        """Whether its products with weights in blocks are to count in 8 bits, which is faster."""
        stored = self.narrowest_weights
        return bool(stored and stored.rounds_activations and BLOCK_FORMS[self.target].can_round_activations)

    def weights_of(self, component: str, *, is_language_model: bool) -> str | None:
        """The format of the component's weights, or None for floats.

        One format for the whole variant is that of the graphs which run at every step. A text encoder that
        is a language model then has 8 bits. CLIP rounds badly, and the rest is small or all convolutions.
        """
        if not isinstance(self.weights, str):
            return (self.weights or {}).get(recipe_name(component))
        form = BLOCK_FORMS[self.target]
        if self.precision_of(component) not in form.precisions:
            return None
        if role_of(component) in STEP_ROLES:
            return self.weights
        wide = WEIGHT_FORMATS["int8"]
        return wide.name if is_language_model and wide.bits in form.bits else None

    def precision_of(self, component: str) -> str:
        own = PRECISIONS[self.precision]
        usual = own.name if own.roles is None or role_of(component) in own.roles else own.arithmetic
        return self.precisions.get(recipe_name(component), usual)

    def modules_in_fp32(self, component: str) -> tuple[str, ...]:
        """The patterns of `keep_fp32` that are for this component, without its name."""
        patterns = (pattern.partition(".") for pattern in self.keep_fp32)
        kept = tuple(module or EVERY_MODULE for name, _, module in patterns if name == recipe_name(component))
        return () if self.precision_of(component) == "fp32" and not self.weights else kept

    @property
    def graph_file(self) -> str:
        """Its name in each component's folder."""
        return "openvino_model.xml" if self.format == "openvino" else "model.onnx"


class Sample(Resolved):
    """`image` is never serialized, so that no manifest holds a path; `image_sha256` stands for it.

    `steps` is None for the model's own number.
    """

    prompt: str = ""
    seed: int = 0
    steps: int | None = None
    size: tuple[int, int] | None = None
    image: Path | None = Field(None, exclude=True)
    image_sha256: str | None = None


class Card(Resolved):
    """What shapes the cards and nothing else. `publisher_url` comes from the catalogue."""

    text: str = ""
    markdown: str = ""
    template: Path | None = None
    overview_template: Path | None = None
    tags: tuple[str, ...] = ()
    publisher_url: str | None = None


class LicenseFile(Resolved):
    """`path` is never serialized, so that no key depends on where a recipe lies."""

    path: Path = Field(exclude=True)
    name: str
    sha256: str


class Recipe(Resolved):
    """`components` and `safety_checker` cover what any variant has. `shard_size` is in bytes.

    `components` is None for all that the source has.
    """

    name: str
    license: str
    license_name: str | None = None
    license_link: str | None = None
    license_file: LicenseFile | None = None
    base_model: tuple[str, ...] = ()
    source: Source
    unet: Location | None = None
    transformer: Location | None = None
    text_encoder: Location | None = None
    text_encoder_2: Location | None = None
    text_encoder_3: Location | None = None
    vae: Location | None = None
    controlnets: dict[str, Location] = {}
    loras: tuple[Lora, ...] = ()
    embeddings: tuple[Embedding, ...] = ()
    clip_skip: int | None = None
    scheduler: str | None = None
    sampling: Sampling = Sampling()
    components: tuple[str, ...] | None = None
    safety_checker: bool = True
    shard_size: int = 20 * 10**9
    calibration_prompts: tuple[str, ...] = ()
    samples: tuple[Sample, ...] = ()
    card: Card = Card()
    variants: dict[str, Variant]

    @property
    def swaps(self) -> dict[str, Location]:
        """The networks that replace the source's own, by slot."""
        return {name: swap for name in SLOTS if isinstance(swap := getattr(self, name, None), Location)}

    def shard_size_of(self, variant: Variant) -> int:
        asked = variant.shard_size or self.shard_size
        return min(asked, TARGETS[variant.target].largest_file or asked)
