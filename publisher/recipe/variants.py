"""Variants as written, one by one or as a matrix, and what each target can take."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, WrapValidator

from publisher.precisions import FLOAT_WEIGHTS, PRECISIONS, WEIGHT_FORMATS, narrowest
from publisher.recipe import fields, spec, vocabulary
from publisher.recipe.fields import Several, graphs_of
from publisher.recipe.validation import PlacedProblem, WrittenMapping
from publisher.targets.block_forms import BLOCK_FORMS
from publisher.targets.providers import TARGETS

MAX_VARIANTS = 1000

Batch = Annotated[int, Field(ge=1, le=64)]
_AXES = ("precision", "weights", "target", "format", "opset", "size", "batch")


_Format = Annotated[str, *fields.one_of(vocabulary.WEIGHTS, vocabulary.WEIGHTS_SPELLINGS)]
_Formats = dict[fields.ComponentChoice, _Format]


def _read_weights(given: object, _: object) -> Any:
    """As the one form that it is written in, so that a mistake gets one message."""
    return TypeAdapter(_Formats if isinstance(given, dict) else _Format).validate_python(given)


Weights = Annotated[_Format | _Formats, WrapValidator(_read_weights)]


def _by_graph(by_component: Mapping[str, str]) -> dict[str, str]:
    # `vae` comes first, so that a half that is named by itself wins.
    return {graph: value for name, value in sorted(by_component.items()) for graph in graphs_of(name)}


def _resolved_weights(written: str | Mapping[str, str]) -> str | dict[str, str] | None:
    if isinstance(written, str):
        return None if written == FLOAT_WEIGHTS else written
    return {name: value for name, value in _by_graph(written).items() if value != FLOAT_WEIGHTS} or None


class VariantSettings(WrittenMapping):
    precisions: dict[fields.ComponentChoice, fields.PrecisionChoice] = {}
    """Components whose precision differs from `precision`. `vae` and `controlnets` mean all of theirs."""
    fp32_io: bool = False
    """Keep float inputs and outputs in fp32."""
    keep_fp32: Several[fields.ModulePattern] = []
    """Modules that stay in fp32, such as unet.conv_out."""
    int64_inputs: bool = False
    """Take a UNet's `timestep` and CLIP's `input_ids` as int64, as many C# and JavaScript programs do."""
    components: Several[fields.ComponentChoice] | None = Field(None, min_length=1)
    """Build only these. Default: the recipe's."""
    safety_checker: bool | None = None
    """Include the source's safety checker. Default: the recipe's."""
    shard_size: fields.ByteCount | None = None
    """Split a component's weights into files of at most this size. Default: the recipe's."""

    def variant(self, axes: Mapping[str, Any]) -> spec.Variant:
        target = TARGETS[axes.get("target", "cpu")]
        weights, form = _resolved_weights(axes.get("weights", FLOAT_WEIGHTS)), BLOCK_FORMS.get(target.name)
        kept = (pattern.partition(".") for pattern in self.keep_fp32)
        return spec.Variant.model_validate(
            {
                "opset": max(target.default_opset, form.first_opset if weights and form else 0),
                **axes,
                "weights": weights,
                "precisions": _by_graph(self.precisions),
                "fp32_io": self.fp32_io,
                "int64_inputs": self.int64_inputs,
                "shard_size": self.shard_size,
                "keep_fp32": [graph + dot + rest for name, dot, rest in kept for graph in graphs_of(name)],
            }
        )


def _unsupported_weights(variant: spec.Variant) -> Iterator[PlacedProblem]:
    by_component = variant.weights if isinstance(variant.weights, dict) else {}
    asked = set(by_component.values()) if by_component else {str(variant.weights)}
    form = BLOCK_FORMS.get(variant.target)
    for stored in (each for name, each in WEIGHT_FORMATS.items() if name in asked):
        if form is None or stored.bits not in form.bits:
            others = ", ".join(name for name, other in BLOCK_FORMS.items() if stored.bits in other.bits)
            yield (
                ("weights",),
                f"the {variant.target} target takes no {stored.name} weights; they are for: {others}.",
            )
    if form and variant.opset < form.first_opset:
        yield ("opset",), f"on the {variant.target} target, `weights` needs opset {form.first_opset}."
    precisions = map(variant.precision_of, by_component) if by_component else [variant.precision]
    for name in precisions:
        if form and name not in form.precisions:
            taken = " or ".join(form.precisions)
            yield (
                ("weights",),
                f"on the {variant.target} target it goes with `precision` {taken}, not {name}.",
            )
            return


def _unsupported(variant: spec.Variant) -> Iterator[PlacedProblem]:
    target = TARGETS[variant.target]
    if variant.opset not in target.opsets:
        span = f"{target.opsets[0]} to {target.opsets[-1]}"
        yield ("opset",), f"the {target.name} target takes opsets {span}, not {variant.opset}."
    asked: dict[str, tuple[str, ...]] = {
        value: ("precisions", name) for name, value in variant.precisions.items()
    }
    for precision, place in {**asked, variant.precision: ("precision",)}.items():
        if precision not in target.precisions:
            others = ", ".join(name for name, other in TARGETS.items() if precision in other.precisions)
            taken = " or ".join(target.precisions)
            yield place, f"the {target.name} target takes {taken}; {precision} is for: {others}."
        elif precision == "bf16" and target.name == "openvino" and variant.format != "openvino":
            yield place, "on the openvino target, bf16 needs `format: openvino`."
    if variant.weights:
        yield from _unsupported_weights(variant)
    if variant.format == "openvino" and variant.target != "openvino":
        yield ("format",), f"OpenVINO IR needs `target: openvino`, not {variant.target}."


class Axes(WrittenMapping):
    precision: fields.PrecisionChoice | None = None
    """The float type of weights and activations. Default: fp32."""
    weights: Weights | None = None
    """Store linear layers in blocks of 4 or 8 bits, or give that by component. Default: float."""
    target: fields.TargetName | None = None
    """The execution provider that the graphs are made for. Default: cpu."""
    format: fields.FormatChoice | None = None
    """`openvino` writes OpenVINO IR, on the openvino target. Default: onnx."""
    opset: int | None = None
    """The ONNX opset. Default: the target's."""
    size: fields.PictureSize | None = None
    """Fix the picture's WIDTHxHEIGHT. Default: any multiple of 8."""
    batch: Batch | None = None
    """Fix the number of pictures in a run. Default: any."""

    def axes(self) -> dict[str, Any]:
        return {axis: value for axis in _AXES if (value := getattr(self, axis)) is not None}


class WrittenVariant(VariantSettings, Axes):
    def resolve(self) -> spec.Variant:
        return self.variant(self.axes())

    def conflicts(self) -> Iterator[PlacedProblem]:
        return _unsupported(self.resolve())

    def contradictions_of(self, tag: str) -> Iterator[str]:
        """A tag is only a name: `fp16-cuda: {}` would publish fp32 for the CPU under it."""
        words = re.findall("|".join([*(name for name in TARGETS if "-" in name), "[^._-]+"]), tag.lower())
        resolved = self.resolve()
        formats = resolved.weights.values() if isinstance(resolved.weights, dict) else [resolved.weights]
        words = [word for word in words if word not in formats]
        if said := [word for word in words if word in WEIGHT_FORMATS.keys() - PRECISIONS.keys()]:
            yield f"the tag says {said[0]}, but no weights are. Set `weights`."
        for axis, values in (("precision", PRECISIONS), ("target", TARGETS)):
            said = [word for word in words if word in values]
            if said and getattr(self, axis) is None and getattr(resolved, axis) not in said:
                yield f"the tag says {said[0]}, but the default is {getattr(resolved, axis)}. Set `{axis}`."


class Matrix(VariantSettings):
    """Every combination of the values, tagged [WEIGHTS-]PRECISION-TARGET[-ir][-opsetN][-WxH][-batchN].

    After WEIGHTS, fp32 is left out.
    """

    precision: Several[fields.PrecisionChoice] = Field(["fp32"], min_length=1)
    weights: Several[Weights] = []
    target: Several[fields.TargetName] = Field(["cpu"], min_length=1)
    format: Several[fields.FormatChoice] = []
    opset: Several[int] = []
    size: Several[fields.PictureSize] = []
    batch: Several[Batch] = []
    exclude: Several[Axes] = Field([], max_length=100)
    """Combinations to leave out: each that has all of an entry's values."""

    def _axes(self) -> dict[str, list[Any]]:
        return {
            axis: list({repr(value): value for value in values}.values())
            for axis in _AXES
            if (values := getattr(self, axis))
        }

    def _combinations(self) -> Iterator[dict[str, Any]]:
        axes = self._axes()
        return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))

    def count(self) -> int:
        """How many combinations there are, before `exclude`."""
        return math.prod(map(len, self._axes().values()))

    def expand(self) -> Iterator[tuple[str, spec.Variant]]:
        excluded = [entry.axes().items() for entry in self.exclude]
        for axes in self._combinations():
            if not any(entry <= axes.items() for entry in excluded):
                yield _tag(axes), self.variant(axes)

    def problems(self) -> Iterator[PlacedProblem]:
        for index, entry in enumerate(self.exclude):
            values = entry.axes()
            if not values or any(value not in getattr(self, axis) for axis, value in values.items()):
                yield ("exclude", index), "matches no combination of this matrix."
        for _, variant in self.expand():
            for place, text in _unsupported(variant):
                yield place, f"{text} Use `exclude`, or a second matrix."

    def conflicts(self) -> Iterator[PlacedProblem]:
        if self.count() > MAX_VARIANTS:
            yield (), f"makes more than {MAX_VARIANTS} variants."
        else:
            yield from self.problems()


def _tag(axes: Mapping[str, Any]) -> str:
    words, weights = [axes["precision"], axes["target"]], axes.get("weights")
    if stored := narrowest(weights.values() if isinstance(weights, dict) else [weights]):
        words = [stored.name, *(word for word in words if word != "fp32")]
    if axes.get("format") == "openvino":
        words.append("ir")
    if "opset" in axes:
        words.append(f"opset{axes['opset']}")
    if "size" in axes:
        words.append("{}x{}".format(*axes["size"]))
    if "batch" in axes:
        words.append(f"batch{axes['batch']}")
    return "-".join(words)
