"""A LoRA file as pairs of low-rank factors, from kohya's, PEFT's and diffusers' spellings."""

import math
import re
from dataclasses import dataclass
from typing import Any

from publisher.checkpoint import StoredTensor
from publisher.errors import SourceError
from publisher.sources import layout
from publisher.sources.places import Place, parse_json
from publisher.sources.weights_file import read_weights

_FACTOR = re.compile(
    r"\.(?:lora_(?P<peft>[AB])(?:\.[\w-]+)?|(?:lora_|lora\.|lora_linear_layer\.)?(?P<side>down|up))\.weight$"
)
_SIDES = {"A": "down", "B": "up"}
_NETWORKS = {
    "lora_unet_": "unet",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "unet.": "unet",
    "text_encoder.": "text_encoder",
    "text_encoder_2.": "text_encoder_2",
    "diffusion_model.": "unet",
    "model.diffusion_model.": "unet",
}
_UNSUPPORTED = {
    r"dora_scale|lora_magnitude_vector": "DoRA",
    r"\.hada_": "LoHa",
    r"\.lokr_": "LoKr",
    r"\.lora_mid\b": "Tucker-decomposed LoCon",
    r"\.oft_": "OFT",
    r"\.[ab][12]\.weight": "GLoRA",
    r"\.(diff|diff_b|w_norm|b_norm)$": "full-difference",
}


@dataclass(frozen=True)
class Factors:
    """The change to one module's weight is `gain * up @ down`. `key` is the module as the file names it."""

    key: str
    network: str
    module: str
    down: StoredTensor
    up: StoredTensor
    gain: float


def flattened(module: str) -> str:
    """kohya's spelling of a module, to which every other can be reduced."""
    return module.replace(".", "_").removeprefix("text_model_")


def _target_of(key: str) -> tuple[str, str]:
    """The network and the module, which keeps the file's separators."""
    module = key.removeprefix("base_model.model.")
    prefix = next((prefix for prefix in _NETWORKS if module.startswith(prefix)), "")
    module = module.removeprefix(prefix).removeprefix("base_model.model.")
    network = _NETWORKS.get(prefix) or (
        "text_encoder" if module.startswith(("text_model.", "encoder.")) else "unet"
    )
    # Before PEFT, diffusers kept the factors in attention processors, as `to_q_lora` and so on.
    module = module.replace(".processor.", ".").removesuffix("_lora")
    if network == "unet":
        return network, re.sub(r"\.to_out$", ".to_out.0", module)
    return network, re.sub(r"\.to_(q|k|v|out)$", r".\1_proj", module)


def read_lora(place: Place) -> list[Factors]:
    contents = read_weights(place)
    for pattern, kind in _UNSUPPORTED.items():
        if any(map(re.compile(pattern).search, contents.tensors)):
            raise SourceError(f"{place} holds {kind} weights. Only plain LoRA and LoCon can be merged.")
    modules: dict[str, dict[str, StoredTensor]] = {}
    strays = []
    for name, tensor in contents.tensors.items():
        if match := _FACTOR.search(name):
            key, part = name[: match.start()], match["side"] or _SIDES[match["peft"]]
        else:
            key, _, part = name.rpartition(".")
        if (match or part == "alpha") and part not in modules.setdefault(key, {}):
            modules[key][part] = tensor
        else:
            strays.append(name)
    if not any("down" in parts for parts in modules.values()):
        raise SourceError(f"{place} is listed under `loras` and holds no LoRA weights.")
    if strays:
        raise SourceError(
            f"{place} has {len(strays)} tensors that are no part of a LoRA, such as {strays[0]}."
        )
    settings = _peft_settings(place, contents.metadata)
    return [_factors(place, key, parts, settings) for key, parts in modules.items()]


def _peft_settings(place: Place, metadata: dict[str, str]) -> dict[str, Any]:
    """PEFT keeps alpha outside the tensors: in diffusers' metadata, or in a file beside them."""
    if "lora_adapter_metadata" in metadata:
        return parse_json(metadata["lora_adapter_metadata"], f"The metadata of {place}")
    beside = layout.adapter_config(place)
    return beside.read_json() if beside else {}


def _factors(place: Place, key: str, parts: dict[str, StoredTensor], settings: dict[str, Any]) -> Factors:
    if missing := {"down", "up"} - parts.keys():
        raise SourceError(f"{place} is incomplete: {key} lacks its {min(missing)} weight.")
    down, up = parts["down"], parts["up"]
    rank = down.shape[0] if len(down.shape) > 1 else 0
    if not rank or up.shape[1:] not in ((rank,), (rank, 1, 1)):
        raise SourceError(f"{place} is damaged: {key} has factors of shapes {down.shape} and {up.shape}.")
    network, module = _target_of(key)

    def setting(name: str) -> Any:
        return settings.get(f"{network}.{name}", settings.get(name))

    alpha = setting("lora_alpha")
    if "alpha" in parts:
        alpha = float(parts["alpha"].read().item()) if math.prod(parts["alpha"].shape) == 1 else math.nan
    elif isinstance(patterns := setting("alpha_pattern"), dict):
        alpha = next((value for text, value in patterns.items() if _is_meant(place, text, module)), alpha)
    if alpha is None:
        alpha = rank
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
        raise SourceError(f"{place} is damaged: the alpha of {key} is not a number.")
    return Factors(
        key, network, module, down, up, alpha / (math.sqrt(rank) if setting("use_rslora") else rank)
    )


def _is_meant(place: Place, pattern: str, module: str) -> bool:
    """PEFT's patterns name the end of a module. They may be regular expressions, which are never run."""
    ending = pattern.replace("\\.", ".")
    if not re.fullmatch(r"[\w.]+", ending):
        raise SourceError(f"{place} sets alpha by the expression {pattern}; only module names are supported.")
    return f".{module}".endswith(f".{ending.removeprefix('text_model.')}")
