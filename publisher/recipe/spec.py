"""A recipe once resolved: defaults filled in, the matrix expanded, paths absolute, every value checked."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from publisher.families import ComponentName

Precision = Literal["fp32", "fp16", "int8"]
CheckLevel = Literal["none", "quick", "full"]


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
    prediction_type: Literal["epsilon", "v_prediction"] | None = None


class Lora(Location):
    scale: float = 1.0


class Variant(Resolved):
    """How the graphs are made. `size` is (width, height) in pixels; `batch` counts images.

    `precisions` overrides `precision` by component. `keep_fp32` holds module names or glob patterns that
    start with a component, such as `unet.conv_out`. `fp32_io` keeps float inputs and outputs in fp32.
    """

    precision: Precision = "fp32"
    target: str = "cpu"
    opset: int = 17
    format: Literal["onnx", "openvino"] = "onnx"
    size: tuple[int, int] | None = None
    batch: int | None = None
    precisions: dict[ComponentName, Precision] = {}
    fp32_io: bool = False
    keep_fp32: tuple[str, ...] = ()

    @property
    def graph_file(self) -> str:
        """Its name in each component's folder."""
        return "openvino_model.xml" if self.format == "openvino" else "model.onnx"


class Sample(Resolved):
    """`image` is never serialized, so that no manifest holds a path; `image_sha256` stands for it."""

    prompt: str = ""
    seed: int = 0
    steps: int = 20
    size: tuple[int, int] | None = None
    image: Path | None = Field(None, exclude=True)
    image_sha256: str | None = None


class Card(Resolved):
    """What shapes the model card and nothing else."""

    text: str = ""
    template: Path | None = None
    tags: tuple[str, ...] = ()


class Recipe(Resolved):
    """`components` is None for all that the source has. `shard_size` is in bytes."""

    name: str
    license: str
    source: Source
    vae: Location | None = None
    loras: tuple[Lora, ...] = ()
    clip_skip: int | None = None
    scheduler: str | None = None
    components: tuple[ComponentName, ...] | None = None
    safety_checker: bool = True
    shard_size: int = 20 * 10**9
    calibration_prompts: tuple[str, ...] = ()
    samples: tuple[Sample, ...] = ()
    card: Card = Card()
    variants: dict[str, Variant]
