"""The words that a recipe or a command may choose from, and their other common spellings."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping

from publisher.errors import PublisherError
from publisher.precisions import FLOAT_WEIGHTS, PRECISIONS, WEIGHT_FORMATS
from publisher.recipe.names import choices_hint
from publisher.schedulers import SCHEDULERS, SIGMA_FLAGS, SIGMAS, SPACINGS
from publisher.targets.providers import TARGETS

PRECISION_SPELLINGS = {spelling: name for name, each in PRECISIONS.items() for spelling in each.spellings}
WEIGHTS = (*WEIGHT_FORMATS, FLOAT_WEIGHTS)
WEIGHTS_SPELLINGS = {spelling: name for name, each in WEIGHT_FORMATS.items() for spelling in each.spellings}
PREDICTION_SPELLINGS = {"eps": "epsilon", "v": "v_prediction", "v-pred": "v_prediction", "x0": "sample"}

# diffusers' classes, and the names in AUTOMATIC1111 and ComfyUI.
SCHEDULER_SPELLINGS = {
    **{each.class_name: name for name, each in reversed(SCHEDULERS.items())},
    **{each.edm_class: name for name, each in reversed(SCHEDULERS.items()) if each.edm_class},
    **{each.flow_class: name for name, each in reversed(SCHEDULERS.items()) if each.flow_class},
    **{name.replace("++", "pp"): name for name in SCHEDULERS},
    "DPMSolverSDEScheduler": "dpm++-sde",
    "dpm++ 2m": "dpm++",
    "dpmpp_2m": "dpm++",
    "dpm++ 2s": "dpm++-single",
    "dpm++ 2s a": "dpm++-sde",
    "dpmpp_2s_ancestral": "dpm++-sde",
    "dpm_2_ancestral": "dpm2-a",
    "euler_ancestral": "euler-a",
    "plms": "pndm",
}
_SIGMAS_ENDING = re.compile(rf"(.+?)[\s._-]+({'|'.join(SIGMA_FLAGS)})\s*", re.IGNORECASE)

# Licence ids that the Hub accepts in a card, the usual ones for image models first.
LICENSES = (
    *("creativeml-openrail-m", "openrail++", "openrail", "mit", "apache-2.0", "other", "unknown"),
    *("cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nd-4.0", "cc-by-nc-sa-4.0"),
    *("cc-by-nc-nd-4.0", "cc", "cc-by-2.0", "cc-by-3.0", "cc-by-sa-3.0", "cc-by-nc-2.0", "cc-by-nc-3.0"),
    *("cc-by-nc-sa-2.0", "cc-by-nc-sa-3.0", "cc-by-nc-nd-3.0", "bigscience-openrail-m"),
    *("bigscience-bloom-rail-1.0", "afl-3.0", "agpl-3.0", "artistic-2.0", "bsd", "bsd-2-clause"),
    *("bsd-3-clause", "gpl", "gpl-2.0", "gpl-3.0", "isc", "lgpl-2.1", "lgpl-3.0", "mpl-2.0"),
    *("unlicense", "wtfpl"),
)

MAX_SIDE = 8192
SIZE_PATTERN = r"^\s*([0-9]{1,9})\s*(?:[xX*\u00d7]\s*([0-9]{1,9}))?\s*$"


def _plain(word: str) -> str:
    return re.sub(r"[\s._-]", "", unicodedata.normalize("NFKC", word)).lower()


def choose(given: object, choices: Iterable[str], spellings: Mapping[str, str] | None = None) -> str:
    """The choice that is meant, whatever the case and separators. Raises ValueError with the valid ones."""
    valid = list(choices)
    if not isinstance(given, str):
        raise ValueError(f"must be one word. Choose from: {', '.join(valid)}.")
    meanings = {**(spellings or {}), **{choice: choice for choice in valid}}
    meant = {_plain(spelling): choice for spelling, choice in meanings.items()}.get(_plain(given))
    if meant is None:
        raise ValueError(f"`{given[:40]}` is not known. {choices_hint(given, valid)}")
    return meant


def chosen(argument: str, read: Callable[[str], str], given: str | None) -> str | None:
    """What one of the functions below makes of a caller's argument, if it was given."""
    try:
        return None if given is None else read(given)
    except ValueError as error:
        raise PublisherError(f"The {argument} {error}") from None


def target_name(given: object) -> str:
    if isinstance(given, str) and given.strip().lower().startswith("rocm"):
        raise ValueError("onnxruntime dropped its ROCm provider in 1.23. For AMD GPUs on Linux use migraphx.")
    providers = {target.provider: name for name, target in reversed(TARGETS.items())}
    return choose(given, TARGETS, {**providers, "dml": "directml", "trt": "tensorrt", "winml": "windowsml"})


def scheduler_name(given: object) -> str:
    """The short name, with its sigmas if it names any: `DPM++ 2M Karras` is `dpm++-karras`."""
    ending = _SIGMAS_ENDING.fullmatch(given[:100]) if isinstance(given, str) else None
    stem = ending[1] if ending else given
    # The web UIs' k_ names a library, and their _gpu where the noise is made.
    name = choose(
        re.sub(r"^k_|_gpu$", "", stem) if isinstance(stem, str) else stem, SCHEDULERS, SCHEDULER_SPELLINGS
    )
    return f"{name}-{ending[2].lower()}" if ending else name


def spacing_name(given: object) -> str:
    return choose(given, SPACINGS, {"sgm_uniform": "trailing"})


def sigmas_name(given: object) -> str:
    return choose(given, SIGMAS)


def parse_size(given: object) -> tuple[int, int]:
    """(width, height) from `768x512`, or from `512` for a square. Raises ValueError."""
    match = re.match(SIZE_PATTERN, given) if isinstance(given, str) else None
    if not match:
        raise ValueError("must be WIDTHxHEIGHT in pixels, such as 512x768.")
    width, height = int(match[1]), int(match[2] or match[1])
    if any(side % 8 or not 8 <= side <= MAX_SIDE for side in (width, height)):
        raise ValueError(f"{width}x{height} will not do: each side is a multiple of 8, up to {MAX_SIDE}.")
    return width, height
