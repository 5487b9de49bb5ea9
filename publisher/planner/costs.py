"""What a publish will send and what it needs, estimated before anything is downloaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from publisher.artifact.documents import CARD, CHECKSUMS, LEDGER, MANIFEST, SIGNATURE
from publisher.checkpoint import SAMPLING_FILE, SCHEDULER_FILE
from publisher.families.components import (
    NETWORK_OF,
    TOKENIZER_OF,
    components_for,
    network_of,
    recipe_name,
    role_of,
    with_role,
)
from publisher.families.slots import TRANSFORMER
from publisher.planner.cards import has_stated_fields
from publisher.planner.decisions import Decision
from publisher.precisions import PRECISIONS, WEIGHT_FORMATS
from publisher.recipe.spec import CheckLevel, Recipe, Variant
from publisher.sources.estimate import SourceEstimate, estimate
from publisher.sources.locations import model_files
from publisher.targets.providers import TARGETS

FREE_PRIVATE_STORAGE = 100 * 10**9

_TOKENIZER_FILES = ("merges.txt", "special_tokens_map.json", "tokenizer_config.json", "vocab.json")
_OTHER_TOKENIZER_FILES = ("added_tokens.json", "merges.txt", "spiece.model", "tokenizer.json", "vocab.json")
# Only the size tells T5 and Qwen3 from CLIP before a download, and SDXL's networks from SD1's.
_BILLION = 1e9
# Of the parameters of a UNet or a ControlNet, those in linear layers.
_LINEAR_SHARE = {"small": 0.3, "large": 0.87}
# Peak memory in bytes, from the builds in docs/benchmarks.md.
_UNCHECKED_MEMORY = 1.1e9
# Their layers are larger, and several are rounded at once.
_UNCHECKED_TRANSFORMER_MEMORY = 2.5e9
# Graphs run in slices, so little grows with a network. The second figure leaves room for what may.
_CHECKS_MEMORY = 1e9
_CHECKS_BYTES_PER_PARAMETER = 0.9
_MOST_GROWTH = 4e9
# More where a slice's weights are converted for the CPU, and for the activations of a large picture.
_CONVERSION_MEMORY = 1.1e9
_PICTURE_MEMORY = 1.1e9
_BYTES_PER_PIXEL = 4400
# int8's calibration keeps the activations of three pictures for its backward pass.
_CALIBRATION_MEMORY = 1.8e9
# A network with more parameters is taken to draw 1024x1024, as SDXL does, and any other 512x512.
_LARGE_NETWORK = 1.5e9
# A CPU draws a card's samples with whole graphs.
_WHOLE_MEMORY = 3e9
_WHOLE_BYTES_PER_PARAMETER = {"onnx": 4.7, "openvino": 6.4}


@dataclass(frozen=True)
class Cost:
    """Of one build, in bytes.

    `download` is the source's, which the builds of a model share. `upload` leaves out the files that another
    variant has too. `memory` and `disk` are what a machine that does only this build needs.
    """

    download: int
    upload: int
    memory: int
    disk: int


def _bytes_per_parameter(variant: Variant, component: str, count: float) -> float:
    floats, role = PRECISIONS[variant.precision_of(component)].bytes_per_parameter, role_of(component)
    weights = variant.weights_of(component, is_language_model=role == "text_encoder" and count > _BILLION)
    if weights is None:
        return floats
    has_convolutions = role != "text_encoder" and network_of(component) != TRANSFORMER.name
    share = _LINEAR_SHARE["large" if count > _BILLION else "small"] if has_convolutions else 1
    return share * WEIGHT_FORMATS[weights].bytes_per_parameter + (1 - share) * floats


def _sizes(recipe: Recipe, variant: Variant, source: SourceEstimate) -> dict[str, float]:
    """The bytes of each component that the variant has."""
    wanted = model_files.networks_wanted(recipe)
    return {
        name: count * _bytes_per_parameter(variant, name, count)
        for name, count in source.parameters.items()
        if variant.includes(name)
        and (
            role_of(name) == "control"
            or (NETWORK_OF[name] in wanted and name in (recipe.components or NETWORK_OF))
        )
    }


def weights_key(tag: str, variant: Variant, component: str) -> tuple[object, ...]:
    """Equal for the variants of one recipe in which the component has the same weights file."""
    precision = variant.precision_of(component)
    if PRECISIONS[precision].is_calibrated or variant.format == "openvino":
        return component, tag
    # Before a download it is not known whether a text encoder is reached. Two variants agree on that.
    if weights := variant.weights_of(component, is_language_model=role_of(component) == "text_encoder"):
        return component, precision, *variant.modules_in_fp32(component), weights, variant.target
    arrangement = TARGETS[variant.target].weights_layout(role_of(component), variant.opset)
    return component, precision, *variant.modules_in_fp32(component), *arrangement


def _file_key(recipe: Recipe, tag: str, component: str, size: float) -> tuple[object, ...]:
    """As `weights_key`, and for weights that are split, with the size that they are split at."""
    variant = recipe.variants[tag]
    shard_size = recipe.shard_size_of(variant)
    return *weights_key(tag, variant, component), size > shard_size and shard_size


def _memory(recipe: Recipe, variant: Variant, source: SourceEstimate, check: CheckLevel) -> float:
    stored = _sizes(recipe, variant, source)
    count = max((source.parameters[name] for name in stored), default=0)
    if check == "none" and variant.precision != "int8":
        return _UNCHECKED_TRANSFORMER_MEMORY if TRANSFORMER.name in source.parameters else _UNCHECKED_MEMORY
    on_cpu = variant.format == "openvino" or variant.target in ("cpu", "generic")
    is_converted = variant.format == "openvino" or (on_cpu and variant.precision != "fp32")
    native = (1024, 1024) if count > _LARGE_NETWORK else (512, 512)
    samples = recipe.samples if check != "none" else ()
    sizes = [sample.size or native for sample in samples] + [native] * (check == "full")
    pixels = max(map(math.prod, [variant.size] if variant.size else sizes), default=0)
    more = max(is_converted * _CONVERSION_MEMORY, pixels and _PICTURE_MEMORY + pixels * _BYTES_PER_PIXEL)
    more = max(more, (variant.precision == "int8") * _CALIBRATION_MEMORY)
    sliced = _CHECKS_MEMORY + min(count * _CHECKS_BYTES_PER_PARAMETER, _MOST_GROWTH) + more
    if on_cpu and samples:
        # A CPU widens floats, and leaves blocks as they are.
        as_fp32 = max(stored.values(), default=0) / 4 if variant.weights else count
        return max(sliced, _WHOLE_MEMORY + as_fp32 * _WHOLE_BYTES_PER_PARAMETER[variant.format])
    return sliced


def costs_of(decisions: Sequence[Decision], check: CheckLevel) -> dict[str, Cost]:
    """The cost of each build among the decisions for one model, by tag."""
    if (source := source_estimate(decisions)) is None:
        return {}
    recipe, costs = decisions[0].model.recipe, {}
    stored = {
        _file_key(recipe, decision.tag, name, size)
        for decision in decisions
        if decision.same_inputs
        for name, size in _sizes(recipe, recipe.variants[decision.tag], source).items()
    }
    for tag in (decision.tag for decision in decisions if decision.reads_source):
        variant = recipe.variants[tag]
        sizes = _sizes(recipe, variant, source)
        files = {_file_key(recipe, tag, name, size): size for name, size in sizes.items()}
        # IR is converted from an ONNX graph, which stays beside it.
        written = sum(sizes.values()) * (2 if variant.format == "openvino" else 1)
        # Each of a controlled denoiser's two graphs is converted, with its weights.
        if variant.format == "openvino" and recipe.controlnets:
            written += sum(sizes[name] for name in with_role(sizes, "denoiser"))
        costs[tag] = Cost(
            download=source.download,
            upload=round(sum(size for key, size in files.items() if key not in stored)),
            memory=round(_memory(recipe, variant, source, check)),
            disk=round(source.download + written),
        )
        stored |= files.keys()
    return costs


def source_estimate(decisions: Sequence[Decision]) -> SourceEstimate | None:
    """Of the source that one model's builds share. None if nothing is to be built."""
    for decision in decisions:
        if decision.reads_source and decision.lineage:
            return estimate(decision.model.recipe, decision.lineage)
    return None


def files_sent(
    decision: Decision, source: SourceEstimate | None, check: CheckLevel, *, signed: bool
) -> tuple[str, ...]:
    """Every file that acting on the decision may send. Only the build knows whether it needs some of them."""
    recipe, head = decision.model.recipe, decision.head
    if decision.action == "card" and head:
        return CARD, *([] if has_stated_fields(decision.model, head.manifest) else [MANIFEST]), LEDGER
    if decision.action == "samples":
        return *_sample_files(recipe), CARD, CHECKSUMS, MANIFEST, LEDGER
    if decision.action != "build" or source is None:
        return ()
    variant = recipe.variants[decision.tag]
    sizes, files = _sizes(recipe, variant, source), list(source.licences)
    for name in components_for(map(network_of, sizes)):
        # A controlled denoiser has the plain one's weights.
        if (size := sizes.get(name, sizes.get(recipe_name(name)))) is None:
            continue
        count = math.ceil(size / recipe.shard_size_of(variant))
        weights = "weights.pb" if count == 1 else "weights-*-of-*.pb"
        weights = "openvino_model.bin" if variant.format == "openvino" else weights
        files += [f"{name}/{file}" for file in ("config.json", variant.graph_file, weights)]
    if with_role(source.parameters, "denoiser"):
        files += [model_files.INDEX, SCHEDULER_FILE, f"{SAMPLING_FILE} (if the model has settings)"]
        files += ["feature_extractor/preprocessor_config.json"] if with_role(sizes, "safety_checker") else []
    for encoder, folder in ((name, TOKENIZER_OF[name]) for name in source.parameters if name in TOKENIZER_OF):
        if encoder in sizes and variant.format == "openvino":
            files += [f"{folder}/openvino_tokenizer.{suffix}" for suffix in ("bin", "xml")]
        if TRANSFORMER.name in source.parameters:
            files += [f"{folder}/{file}" for file in ("special_tokens_map.json", "tokenizer_config.json")]
            files += [f"{folder}/{file} (if its kind has one)" for file in _OTHER_TOKENIZER_FILES]
            continue
        has_whole = encoder in sizes and TARGETS[variant.target].is_for_browsers
        files += [f"{folder}/{file}" for file in (*_TOKENIZER_FILES, *["tokenizer.json"] * has_whole)]
        files.append(f"{folder}/added_tokens.json (if it has textual inversions)")
    if source.may_be_archive:
        others = ("LICENSE*", "LICENCE*", "NOTICE*", "feature_extractor/*", "safety_checker/*")
        files += [f"{pattern} (if the source is an archive that has it)" for pattern in others]
    files += (
        [recipe.license_file.name, "LICENSE-SOURCE* (if the source has one)"] if recipe.license_file else []
    )
    files += _sample_files(recipe) if check != "none" else []
    return (*sorted(set(files)), CARD, CHECKSUMS, MANIFEST, LEDGER, *([SIGNATURE] if signed else []))


def _sample_files(recipe: Recipe) -> list[str]:
    files = []
    for number, sample in enumerate(recipe.samples, 1):
        origin = f"a copy of {sample.image}" if sample.image else "if it starts from a test pattern"
        files += [f"samples/{number}-{role}.png" for role in ("picture", "reference")]
        files.append(f"samples/{number}-original.png ({origin})")
    return files
