"""What a source says about its sampling: in marker tensors, metadata, its name and the files beside it."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import numpy as np

from publisher.errors import SourceError
from publisher.families.known import FAMILY_BY_SHA256
from publisher.networks.config_fields import require_valid
from publisher.recipe import vocabulary
from publisher.recipe.spec import PREDICTION_TYPES
from publisher.schedulers import Config
from publisher.sources.formats import presets
from publisher.sources.formats.pipeline_fields import SchedulerFields
from publisher.sources.formats.presets import Preset
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

Value = TypeVar("Value")

_YAML_VALUE = r"""(?m)^[^#\n]*?\b{}["']?:[ \t]*["']?([\w.+-]+)"""
# The configs of SDXL's original code have no `parameterization`, and name a class for it.
_V_SCALING = re.compile(r"(?m)^[^#\n]*\.VScaling\b")
_PLAYGROUND_SCHEDULE = {
    "sigma_min": 0.002,
    "sigma_max": 80.0,
    "sigma_data": 0.5,
    "prediction_type": "epsilon",
}
_PLAYGROUND_SCALING = 0.5
_SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012}


@dataclass(frozen=True)
class Claim(Generic[Value]):
    """`evidence` ends a sentence such as "The source is epsilon: ...".

    A recipe cannot overrule a `firm` claim.
    """

    value: Value
    evidence: str
    firm: bool = False


@dataclass(frozen=True)
class Description:
    """Each field is None where the source is silent.

    `prediction` may be a type that nobody knows, or two that contradict each other. `edm` and `betas` are
    fields of the scheduler's config, and `latents` fields of the VAE's.
    """

    prediction: Claim[str] | None = None
    zero_snr: Claim[bool] | None = None
    betas: Claim[Config] | None = None
    edm: Claim[Config] | None = None
    latents: Claim[Config] | None = None
    preset: Claim[Preset] | None = None
    clip_skip: Claim[int] | None = None
    size: Claim[tuple[int, int]] | None = None

    def over(self, other: "Description") -> "Description":
        """This description, with `other`'s claims where it is silent."""
        return Description(
            **{each.name: getattr(self, each.name) or getattr(other, each.name) for each in fields(self)}
        )


def describe_name(place: Place) -> Description:
    for name in model_files.own_names(place):
        if preset := presets.named_by_makers(name):
            return Description(preset=Claim(preset, f"it is named {name}"))
    return Description()


def describe_scheduler(config: Config) -> Description:
    """Converters write epsilon unless told otherwise, so only another type is sure to be meant."""
    kind = config.get("prediction_type")
    return Description(
        prediction=Claim(kind, "its scheduler's config says so", kind != "epsilon") if kind else None
    )


def describe_file(file: SingleFile) -> Description:
    """Metadata comes late, because merge tools copy it from whichever model came first."""
    description = Description()
    for part in (
        _describe_hash(file.place),
        _describe_tensors(file),
        _describe_web_ui_config(file.place),
        _describe_workflow(file.metadata),
        describe_metadata(file.metadata),
        describe_name(file.place),
    ):
        description = description.over(part)
    return description


def _describe_hash(place: Place) -> Description:
    if family := FAMILY_BY_SHA256.get(place.sha256()):
        kind = "v_prediction" if family == "sd21" else "epsilon"
        return Description(prediction=Claim(kind, f"it is the official {family} file", firm=True))
    return Description()


def _numbers(file: SingleFile, name: str, count: int) -> list[float]:
    tensor = file.tensors.get(name)
    values = (
        tensor.read().astype(np.float64).ravel().tolist()
        if tensor and math.prod(tensor.shape) == count
        else []
    )
    if not values or not all(map(math.isfinite, values)):
        raise SourceError(f"{file.place} is marked as an EDM model, and its {name} is missing or damaged.")
    return values


def _describe_tensors(file: SingleFile) -> Description:
    tensors = file.tensors
    if "edm_mean" in tensors or "edm_std" in tensors:
        evidence = "it has an edm_mean tensor"
        latents = {f"latents_{part}": _numbers(file, f"edm_{part}", 4) for part in ("mean", "std")}
        return Description(
            prediction=Claim("epsilon", evidence, firm=True),
            edm=Claim(_PLAYGROUND_SCHEDULE, evidence),
            latents=Claim(latents | {"scaling_factor": _PLAYGROUND_SCALING}, evidence),
            preset=Claim(presets.PLAYGROUND, evidence),
        )
    if "edm_vpred.sigma_max" in tensors:
        evidence = "it has an edm_vpred.sigma_max tensor"
        schedule: Config = {"sigma_min": 0.002, "sigma_data": 1.0, "sigma_schedule": "exponential"}
        for name in ("sigma_min", "sigma_max"):
            if f"edm_vpred.{name}" in tensors:
                (schedule[name],) = _numbers(file, f"edm_vpred.{name}", 1)
        require_valid(SchedulerFields, schedule, str(file.place))
        return Description(
            prediction=Claim("v_prediction", evidence, firm=True),
            edm=Claim(schedule, evidence),
            preset=Claim(presets.EDM, evidence),
        )
    marked, table = describe_markers(tensors), tensors.get("alphas_cumprod")
    if table and table.shape == (1000,):
        first, last = table.read()[[0, -1]].astype(np.float64)
        # The usual schedule ends at 0.0047. Merges and fp8 can garble the table, so both ends must fit.
        if 0.999 < first < 0.9995 and 0 <= last < 1e-6:
            return marked.over(Description(zero_snr=Claim(True, "its alphas_cumprod table ends at zero")))
    return marked


def describe_markers(names: Collection[str]) -> Description:
    """ComfyUI's empty tensors, whose names are all that they say."""
    return Description(
        prediction=Claim("v_prediction", "it has a v_pred tensor", firm=True) if "v_pred" in names else None,
        zero_snr=Claim(True, "it has a ztsnr tensor", firm=True) if "ztsnr" in names else None,
    )


def _prediction_type(word: str) -> str:
    """diffusers' name for it, or the word itself if it is unknown."""
    try:
        spellings = vocabulary.PREDICTION_SPELLINGS | {"v-zsnr": "v_prediction", "lcm": "epsilon"}
        return vocabulary.choose(word, PREDICTION_TYPES, spellings)
    except ValueError:
        return word[:40]


def _describe_web_ui_config(place: Place) -> Description:
    file = model_files.web_ui_config(place)
    if file is None:
        return Description()
    text, evidence = file.read_bytes().decode(errors="replace"), f"{file.path.name} beside it says so"
    kind, start, end = (
        match[1] if (match := re.search(_YAML_VALUE.format(key), text)) else None
        for key in ("parameterization", "linear_start", "linear_end")
    )
    try:
        betas = _SD_BETAS | {
            key: float(value) for key, value in (("beta_start", start), ("beta_end", end)) if value
        }
    except ValueError:
        raise SourceError(f"{file} has a wrong linear_start or linear_end: each must be a number.") from None
    require_valid(SchedulerFields, betas, str(file))
    predicted = _prediction_type(kind) if kind else "v_prediction" if _V_SCALING.search(text) else None
    return Description(
        prediction=Claim(predicted, evidence, firm=predicted == "v_prediction") if predicted else None,
        betas=Claim(betas, evidence) if betas != _SD_BETAS else None,
    )


def _models_before_saving(nodes: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """ComfyUI's nodes from the one that saved the file back to its loader.

    A merge keeps its first model's settings.
    """
    savers = [node for node in nodes.values() if node["class_type"] in ("CheckpointSave", "ModelSave")]
    node = savers[0] if len(savers) == 1 else None
    for _ in range(len(nodes) if node else 0):
        assert node is not None
        link = node["inputs"].get("model") or node["inputs"].get("model1")
        if not isinstance(link, list):
            return
        node = nodes[str(link[0])]
        yield node


def _describe_workflow(metadata: Mapping[str, str]) -> Description:
    """ComfyUI writes the type that a model was loaded with, even where the workflow then set another."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for node in _models_before_saving(json.loads(metadata["prompt"])):
            evidence = "the ComfyUI workflow in its metadata says so"
            if node["class_type"] == "ModelSamplingContinuousEDM":
                return Description(preset=Claim(presets.EDM, evidence))
            if node["class_type"] == "ModelSamplingDiscrete" and isinstance(
                kind := node["inputs"]["sampling"], str
            ):
                return Description(
                    prediction=Claim(_prediction_type(kind), evidence),
                    zero_snr=Claim(True, evidence) if node["inputs"].get("zsnr") is True else None,
                    preset=Claim(presets.LCM, evidence) if kind == "lcm" else None,
                )
    return Description()


def _predictions_in(metadata: Mapping[str, str]) -> dict[str, str]:
    """The type that each key of the metadata gives."""
    found = {
        key: _prediction_type(metadata[key])
        for key in ("modelspec.prediction_type", "modelspec.predict_key")
        if metadata.get(key)
    }
    if metadata.get("ss_v_parameterization", "").lower() == "true":
        found["ss_v_parameterization"] = "v_prediction"
    # These name the model that training started from, so they count only where nothing else speaks.
    version, architecture = (
        metadata.get(key, "") for key in ("ss_base_model_version", "modelspec.architecture")
    )
    if not found and version.endswith("_v"):
        found["ss_base_model_version"] = "v_prediction"
    if not found and architecture.startswith(("stable-diffusion-v2-768-v", "stable-diffusion-v2-512")):
        found["modelspec.architecture"] = "v_prediction" if "768-v" in architecture else "epsilon"
    return found


def describe_metadata(metadata: Mapping[str, str]) -> Description:
    """The keys of Stability's model spec, of ComfyUI and of kohya's trainer."""

    def claim(value: Value, *keys: str) -> Claim[Value]:
        return Claim(value, f"its {' and '.join(keys)} metadata says so")

    def claims(readers: Mapping[str, Any]) -> Claim[Any] | None:
        values = ((key, read(metadata[key])) for key, read in readers.items() if key in metadata)
        return next((claim(value, key) for key, value in values if value), None)

    def layer(text: str) -> int | None:
        return int(text) if re.fullmatch(r"[1-9]|1[0-2]", text) else None

    def size(text: str) -> tuple[int, int] | None:
        with suppress(ValueError):
            return vocabulary.parse_size(text)
        return None

    predictions = _predictions_in(metadata)
    return Description(
        prediction=claim(" and ".join(sorted(set(predictions.values()))), *predictions)
        if predictions
        else None,
        zero_snr=claims(
            {
                "ss_zero_terminal_snr": lambda text: text.lower() == "true",
                "modelspec.prediction_type": lambda text: "zsnr" in text.lower(),
            }
        ),
        preset=claims(dict.fromkeys(("modelspec.architecture", "modelspec.title"), presets.named_by_makers)),
        clip_skip=claims(dict.fromkeys(("modelspec.encoder_layer", "ss_clip_skip"), layer)),
        size=claims({"modelspec.resolution": size}),
    )
