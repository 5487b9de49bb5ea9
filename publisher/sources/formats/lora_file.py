"""A LoRA, LoHa, LoKr or DoRA file by module, as trainers, ComfyUI, PEFT and diffusers save them."""

import math
import re
from dataclasses import dataclass
from typing import Any

from publisher import events
from publisher.checkpoint import StoredTensor
from publisher.errors import SourceError
from publisher.families.components import role_of
from publisher.sources.formats.description import (
    Description,
    describe_markers,
    describe_metadata,
    describe_name,
)
from publisher.sources.formats.embedding_file import BUNDLE_PREFIX, TextualInversion, bundled_embeddings
from publisher.sources.formats.lora_updates import Update, update_of
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place, parse_json

# PEFT may put the adapter's name after a part's.
_ADAPTER = r"(?:\.[\w-]+)?"
_PARTS = {
    "down": rf"(?:lora_A{_ADAPTER}|(?:lora_|lora\.|lora_linear_layer\.)?down)\.weight",
    "up": rf"(?:lora_B{_ADAPTER}|(?:lora_|lora\.|lora_linear_layer\.)?up)\.weight",
    "mid": r"lora_mid\.weight",
    "alpha": "alpha",
    "dora_scale": "dora_scale",
    "magnitude": rf"lora_magnitude_vector{_ADAPTER}(?:\.weight)?",
    **{
        name: name + _ADAPTER
        for kind in ("hada", "lokr")
        for number in "12"
        for name in (f"{kind}_t{number}", f"{kind}_w{number}_a", f"{kind}_w{number}_b", f"{kind}_w{number}")
    },
}
_PART = re.compile(r"\.(?:" + "|".join(f"(?P<{name}>{pattern})" for name, pattern in _PARTS.items()) + ")$")
# Training starts with these at zero, and a module that it never reached stays so.
_MAY_BE_ZERO = re.compile(r"lora_B|up\.weight$|hada_|lokr_")
# The network that each prefix names. Most trainers call any denoiser a UNet.
_NETWORKS = {
    **dict.fromkeys(
        ("lora_unet_", "lycoris_", "unet.", "diffusion_model.", "model.diffusion_model."), "unet"
    ),
    **dict.fromkeys(("lora_transformer_", "transformer."), "transformer"),
    **dict.fromkeys(("lora_te_", "lora_te1_", "text_encoder."), "text_encoder"),
    **dict.fromkeys(("lora_te2_", "text_encoder_2.", "text_encoders.clip_g.transformer."), "text_encoder_2"),
    **dict.fromkeys(("lora_te3_", "text_encoder_3.", "text_encoders.t5xxl.transformer."), "text_encoder_3"),
    **{f"text_encoders.{name}.transformer.": "text_encoder" for name in ("clip_l", "qwen3_4b", "qwen3_8b")},
}
# The modules of CLIP, T5 and Qwen3, as PEFT saves them with no prefix.
_TEXT_MODULE = re.compile(r"text_model\.|encoder\.|(model\.)?layers\.\d+\.(self_attn|mlp)\.")
# XLabs keeps FLUX.1's factors in attention processors.
_XLABS = {
    r"(double_blocks\.\d+)\.processor\.(qkv|proj)_lora1": r"\1.img_attn.\2",
    r"(double_blocks\.\d+)\.processor\.(qkv|proj)_lora2": r"\1.txt_attn.\2",
    r"single_blocks\.(\d+)\.processor\.qkv_lora": r"single_transformer_blocks.\1.attn.to_qkv",
    r"(single_blocks\.\d+)\.processor\.proj_lora": r"\1.linear2",
}
_UNSUPPORTED = {
    r"\.oft_": "OFT",
    r"\.[ab][12]\.weight": "GLoRA",
    r"\.(diff|diff_b|w_norm|b_norm)$": "full-difference",
}
# PEFT's ways to start training that also change the base model's weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Module:
    """The change to one weight is `gain` times `update`. `key` is the module as the file names it.

    `network` is the one that the file names, which may be another slot in the source.
    With a `magnitude`, which makes it a DoRA, the changed weight is then scaled to those norms. There is one
    for each output, or if `by_input` for each input.
    """

    key: str
    network: str
    name: str
    update: Update
    gain: float
    magnitude: StoredTensor | None
    by_input: bool


@dataclass(frozen=True)
class LoraFile:
    place: Place
    modules: list[Module]
    embeddings: list[TextualInversion]
    description: Description


def flattened(module: str) -> str:
    """kohya's spelling of a module, to which every other can be reduced."""
    return module.replace(".", "_").removeprefix("text_model_").removeprefix("model_")


def _target_of(key: str) -> tuple[str, str]:
    """The network and the module, which keeps the file's separators."""
    module = key.removeprefix("base_model.model.")
    prefix = next((prefix for prefix in _NETWORKS if module.startswith(prefix)), "")
    module = module.removeprefix(prefix).removeprefix("base_model.model.")
    network = _NETWORKS.get(prefix) or ("text_encoder" if _TEXT_MODULE.match(module) else "unet")
    for pattern, plain in _XLABS.items() if ".processor." in module else ():
        module = re.sub(pattern, plain, module)
    # Before PEFT, diffusers kept the factors in attention processors, as `to_q_lora` and so on.
    module = module.replace(".processor.", ".").removesuffix("_lora")
    if role_of(network) == "denoiser":
        return network, module
    return network, re.sub(r"\.to_(q|k|v|out)$", r".\1_proj", module)


def _part_of(name: str) -> tuple[str, str | None]:
    """A tensor's module, and which part of it the tensor is."""
    match = _PART.search(name)
    key, part = (name[: match.start()], match.lastgroup) if match else (name, None)
    if part in ("dora_scale", "magnitude") and key.startswith("lora_") and "." in key:
        # diffusers' converter to kohya's names leaves a dot in these, and leaves them PEFT's magnitudes.
        return key.replace(".", "_"), "magnitude"
    return key, part


def read_lora(place: Place) -> LoraFile:
    if not place.is_file():
        raise SourceError(f"{place} is listed under `loras` and is a model's folder. Name the LoRA's file.")
    contents = read_weights(place, _MAY_BE_ZERO)
    for pattern, kind in _UNSUPPORTED.items():
        if any(map(re.compile(pattern).search, contents.tensors)):
            raise SourceError(
                f"{place} holds {kind} weights. LoRA, LoCon, LoHa, LoKr and DoRA can be merged."
            )
    parts: dict[str, dict[str, StoredTensor]] = {}
    bundled, strays = {}, []
    for name, tensor in contents.tensors.items():
        key, part = _part_of(name)
        if name.startswith(BUNDLE_PREFIX):
            bundled[name] = tensor
        elif part and part not in parts.setdefault(key, {}):
            parts[key][part] = tensor
        elif name not in ("v_pred", "ztsnr"):
            strays.append(name)
    if not any(each.keys() - {"alpha"} for each in parts.values()):
        raise SourceError(f"{place} is listed under `loras` and holds no LoRA weights.")
    if strays:
        raise SourceError(
            f"{place} has {len(strays)} tensors that are no part of a LoRA, such as {strays[0]}."
        )
    metadata = dict(contents.metadata)
    if any(".lora_A." in name for name in contents.tensors):
        # The tools that give a kohya file these names multiply its alpha in, and keep its metadata.
        metadata.pop("ss_network_alpha", None)
    settings = _settings(place, metadata, has_alphas=any("alpha" in each for each in parts.values()))
    modules = [_module(place, key, each, settings) for key, each in parts.items()]
    if not bundled and not any(
        each.magnitude or (each.gain and not each.update.is_zero()) for each in modules
    ):
        raise SourceError(
            f"{place} changes nothing: in each module, a weight or the alpha is zero. It was saved before "
            "any training, or damaged. Remove it from `loras`."
        )
    description = (
        describe_markers(contents.tensors)
        .over(describe_metadata(contents.metadata))
        .over(describe_name(place))
    )
    return LoraFile(place, modules, bundled_embeddings(place, bundled), description)


def _settings(place: Place, metadata: dict[str, str], *, has_alphas: bool) -> dict[str, Any]:
    """What gives alpha where no tensor does, under PEFT's names: metadata, or a file beside the tensors."""
    # PEFT saves no alpha tensors, so a config beside a file that has them is another adapter's.
    beside = None if has_alphas else model_files.adapter_config(place)
    if "lora_adapter_metadata" in metadata:
        settings = parse_json(metadata["lora_adapter_metadata"], f"The metadata of {place}")
    elif beside:
        settings = beside.read_json()
    elif re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", alpha := metadata.get("ss_network_alpha", "")):
        # kohya gives convolutions an alpha of their own.
        own = re.search(r'"conv_alpha": *"?([0-9]{1,9}(\.[0-9]+)?)', metadata.get("ss_network_args", ""))
        return {"lora_alpha": float(alpha), "conv_alpha": float(own[1] if own else alpha)}
    else:
        if place.path.stem == "adapter_model":
            events.notice(
                f"{place} has no adapter_config.json beside it, so its alpha is taken to be its rank."
            )
        return {}
    for key, value in settings.items():
        if key.endswith("init_lora_weights") and str(value).lower().startswith(_CHANGES_THE_BASE):
            raise SourceError(
                f"{place} was trained on changed base weights (init_lora_weights is {value}). Save it as "
                "a plain LoRA, with PEFT's `path_initial_model_for_weight_conversion`."
            )
    return settings


def _module(place: Place, key: str, parts: dict[str, StoredTensor], settings: dict[str, Any]) -> Module:
    try:
        update = update_of(parts)
    except KeyError as missing:
        raise SourceError(f"{place} is incomplete: {key} lacks its {missing.args[0]} weight.") from None
    kinds = {
        part[:5] if part[:5] in ("hada_", "lokr_") else ""
        for part in parts.keys() - {"alpha", "dora_scale", "magnitude"}
    }
    if update.shape is None or len(kinds) > 1:
        shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in parts.items())
        raise SourceError(f"{place} is damaged: the parts of {key} do not fit each other: {shapes}.")
    network, name = _target_of(key)
    if network == "text_encoder" and "CLIPTextModelWithProjection" in str(settings.get("auto_mapping")):
        network = "text_encoder_2"

    def setting(field: str) -> Any:
        return settings.get(f"{network}.{field}", settings.get(field))

    def by_module(field: str, usual: Any) -> Any:
        patterns = setting(field) if isinstance(setting(field), dict) else {}
        return next((value for text, value in patterns.items() if _is_meant(place, text, name)), usual)

    if setting("use_dora") and not parts.keys() & {"dora_scale", "magnitude"}:
        raise SourceError(f"{place} is incomplete: it is a DoRA, and {key} lacks its magnitude.")
    rank = update.rank
    if "alpha" in parts:
        alpha = float(parts["alpha"].read().item()) if math.prod(parts["alpha"].shape) == 1 else math.nan
    else:
        # Where a LoKr has no low-rank part, PEFT still divides by its configured rank, and LyCORIS does not
        # scale.
        rank = rank or by_module("rank_pattern", setting("r"))
        has_kernel = any(math.prod(tensor.shape[2:]) > 1 for tensor in parts.values())
        usual = (setting(field) for field in ("conv_alpha" if has_kernel else "", "lora_alpha", "alpha"))
        alpha = by_module("alpha_pattern", next((value for value in usual if value is not None), rank))
    gain = 1.0
    if rank is not None:
        if not all(isinstance(each, int | float) and abs(each) < 1e30 for each in (alpha, rank)) or rank <= 0:
            raise SourceError(f"{place} is damaged: the alpha or rank of {key} is not a number.")
        gain = alpha / (math.sqrt(rank) if setting("use_rslora") else rank)
    # LyCORIS shapes the norms as the weight, with one axis left.
    # PEFT's are always by output, whatever their shape.
    magnitude = parts.get("dora_scale")
    by_input = bool(magnitude and len(magnitude.shape) > 1 and magnitude.shape[0] == 1)
    return Module(key, network, name, update, gain, magnitude or parts.get("magnitude"), by_input)


def _is_meant(place: Place, pattern: str, module: str) -> bool:
    """PEFT's patterns name the end of a module. They may be regular expressions, which are never run."""
    ending = pattern.replace("\\.", ".").removeprefix("^").removesuffix("$")
    if not re.fullmatch(r"[\w.]+", ending):
        raise SourceError(f"{place} sets alpha by the expression {pattern}; only module names are supported.")
    return f".{module}".endswith(f".{ending.removeprefix('text_model.')}")
