"""Reads a recipe's ControlNets, from folders and single files, and makes sure that they fit its denoiser."""

import re

from publisher.cache import key_of
from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.slots import CONTROLNETS
from publisher.networks.config_fields import require_valid
from publisher.networks.controlnet.fields import ControlNetFields
from publisher.networks.controlnet.tensor_names import ZERO_LAYERS, controlnet_tensors, implied_config
from publisher.networks.tensor_views import under
from publisher.schedulers import Config
from publisher.sources.formats import diffusers_folder
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.config_files import read_config, read_network_config
from publisher.sources.formats.single_file import unwrapped_tensors
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

(_CLASS,) = CONTROLNETS.classes
_UNION = "a union ControlNet, which has several modes"
# By the names of their tensors: things that are offered as ControlNets, and are built otherwise.
_OTHER_KINDS = {
    r"^(control_model\.)?(task_embedding$|control_add_embedding\.)": _UNION,
    r"^difference$": "the difference between a ControlNet and a base model",
    r"^lora_controlnet$": "a Control-LoRA",
    r"^lllite_": "a ControlNet-LLLite",
    r"^(adapter\.)?body\.\d": "a T2I-Adapter",
    r"^(image_proj|ip_adapter)\.": "an IP-Adapter",
    r"transformer_blocks\.\d+\.norm1\.linear|^double_blocks\.": "a ControlNet for Flux or Stable Diffusion 3",
}
# Its residuals must have the shapes of the denoiser's own, and it is given the same conditioning.
_SHARED_FIELDS = (
    "context_width",
    "addition_embed_type",
    "projection_class_embeddings_input_dim",
    "block_out_channels",
    "layers_per_block",
    "downsample_padding",
)
_POOLING = re.compile(rb"^[^#\n]*\bglobal_average_pooling:\s*true", re.IGNORECASE | re.MULTILINE)


def _unsupported(place: Place, kind: str) -> SourceError:
    return SourceError(f"{place} is {kind}. That is not supported: name a plain ControlNet.")


def _read_config(file: Place, place: Place) -> Config:
    stored = read_config(file)
    if stored.get("num_control_type"):
        raise _unsupported(place, _UNION)
    if stored.get("_class_name") != _CLASS:
        named = str(stored.get("_class_name") or "model of no named class")
        raise SourceError(f"`controlnets` needs a {_CLASS}, and {place} holds a {named[:100]}.")
    return read_network_config(file, _CLASS)


def _pools_residuals(file: Place) -> bool:
    """Shuffle's tensors are like any other's. Web UIs go by the YAML beside it, and else by its name."""
    if beside := model_files.web_ui_config(file):
        return bool(_POOLING.search(beside.read_bytes()))
    return any("shuffle" in name.lower() for name in model_files.own_names(file))


def _from_file(file: Place, blueprint: Blueprint) -> Network:
    stored = unwrapped_tensors(read_weights(file, ZERO_LAYERS).tensors)
    for pattern, kind in _OTHER_KINDS.items():
        if any(map(re.compile(pattern).search, stored)):
            raise _unsupported(file, kind)
    denoiser = blueprint.configs[blueprint.denoiser]
    beside = model_files.model_config(file)
    config = _read_config(beside, file) if beside else None
    tensors = controlnet_tensors(under(stored, "control_model.") or stored, config or denoiser)
    if "controlnet_mid_block.weight" not in tensors:
        raise SourceError(f"`controlnets` names {file}, which holds no ControlNet.")
    if config is None:
        config = implied_config(tensors, denoiser) | {"global_pool_conditions": _pools_residuals(file)}
        require_valid(ControlNetFields, config, str(file))
    return Network(_CLASS, config, tensors, key_of(file.fingerprint(), "controlnet"))


def _require_fit(config: Config, blueprint: Blueprint, place: Place) -> None:
    theirs, denoiser = ControlNetFields.model_construct(**config), blueprint.settings(blueprint.denoiser)
    wanted = {name: getattr(denoiser, name) for name in _SHARED_FIELDS}
    wanted |= {
        "in_channels": denoiser.out_channels,
        "pixels_per_latent": blueprint.geometry().pixels_per_latent,
    }
    for name, value in wanted.items():
        if getattr(theirs, name) != value:
            field = name.replace("context_width", "cross_attention_dim")
            raise SourceError(
                f"{place} is a ControlNet for other models: its {field} is {getattr(theirs, name)}, and the "
                f"source needs {value}. Choose one for this family."
            )
    if theirs.conditioning_channels != 3:
        raise _unsupported(
            place, f"a ControlNet that takes {theirs.conditioning_channels} channels, not a picture"
        )


def read_controlnet(place: Place, blueprint: Blueprint) -> Network:
    """A file with no config beside it takes its settings from the denoiser, as web UIs do."""
    if blueprint.task not in blueprint.pipelines.controlled:
        raise SourceError(
            f"The source is made for {blueprint.task}, which diffusers does not do with a ControlNet."
        )
    if blueprint.task != "text-to-image" and blueprint.settings(blueprint.denoiser).time_cond_proj_dim:
        raise SourceError("With a ControlNet, diffusers draws an LCM only from text, which this one cannot.")
    if model_files.is_pipeline(place):
        raise SourceError(
            f"`controlnets` names {place}, which is a whole pipeline. Name a ControlNet's own folder."
        )
    if place.is_file():
        network = _from_file(place, blueprint)
        _require_fit(network.config, blueprint, place)
        return network
    config = _read_config(place / model_files.CONFIG, place)
    _require_fit(config, blueprint, place)  # Before its weights are downloaded.
    return diffusers_folder.read_network(place, _CLASS, config, ZERO_LAYERS)
