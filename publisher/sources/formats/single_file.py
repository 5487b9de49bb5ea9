"""A checkpoint in one file as trainers and merge tools leave it: a whole pipeline, or one network."""

import re
from collections.abc import Collection

from publisher.cache import key_of
from publisher.checkpoint import Network, Tensors
from publisher.errors import SourceError
from publisher.families.components import with_role
from publisher.families.slots import TINY_VAE, TRANSFORMER, VAE
from publisher.networks.kinds import kind_of
from publisher.networks.tensor_views import size_of, under
from publisher.networks.unet.tensor_names import unet_tensors
from publisher.schedulers import Config
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.pipeline_index import ABSENT, class_in
from publisher.sources.formats.text_encoder_file import clip_at
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations.places import Place

# Left by torch.compile, by DataParallel and by flattening a .ckpt.
_WRAPPING = re.compile(r"^(state_dict\.|module\.)+|_orig_mod\.")
# These say how a model is sampled, or are tables that training derived from that.
_MARKERS = re.compile(
    r"v_pred|ztsnr|edm_(mean|std|vpred\..*)|betas|logvar|(sqrt|log|posterior)_\w+|alphas_\w+|denoiser\.sigmas"
)
_NETWORK_PREFIXES = (
    *("model.diffusion_model.", "diffusion_model.", "unet.", "model_ema."),
    *("first_stage_model.", "vae.", "cond_stage_model.", "conditioner.", "text_encoders."),
)
_DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_CONTROL = re.compile(r"input_hint_block|controlnet_(cond_embedding|blocks)|^control_layers\.")
_UNET_ENDS = ("output_blocks.", "up_blocks.")
_LORA = re.compile(r"lora_(up|down|[AB])\b|lora\.(up|down)\.|hada_w1|lokr_w1")
_OTHER_KINDS = {
    _LORA.pattern: "a LoRA. List it under `loras` in the recipe",
    _CONTROL.pattern: "a ControlNet. List it under `controlnets` in the recipe",
    r"^(emb_params$|clip_[lg]$|string_to_param\.)": "a textual inversion. List it under `embeddings`",
    r"^\d+\.conv\.0\.weight$": "one half of a tiny autoencoder. Name a file or folder with both",
    r"^(text_model\.encoder|encoder\.block|model\.layers)\.": (
        "a text encoder. Name it under `text_encoder`, `text_encoder_2` or `text_encoder_3`"
    ),
    r"^redux_": "FLUX.1 Redux, which is not supported",
}


def unwrapped_tensors(stored: Tensors) -> Tensors:
    return {_WRAPPING.sub("", name): tensor for name, tensor in stored.items()}


def _transformer_config(tensors: Tensors) -> Config | None:
    if any(map(_CONTROL.search, tensors)):
        return None
    configs = ((name, kind_of(name).config_of(tensors)) for name in TRANSFORMER.classes)
    return next((config | {"_class_name": name} for name, config in configs if config), None)


class SingleFile:
    """`transformer_config` has the fields that the tensors of its transformer imply, if it holds one."""

    def __init__(self, place: Place) -> None:
        contents = read_weights(place)
        self.place, self.metadata, self.notes = place, contents.metadata, contents.notes
        self.tensors = unwrapped_tensors(contents.tensors)
        self.unet = under(self.tensors, *_DENOISER_PREFIXES)
        bare = {name: tensor for name, tensor in self.tensors.items() if not _MARKERS.fullmatch(name)}
        self.unet = self.unet or under(self.tensors, "unet.") or bare
        # A LoRA's names can start as a UNet's do, but end otherwise.
        if not any(
            name.startswith(_UNET_ENDS) and not _LORA.search(name) and name.endswith(".weight")
            for name in self.unet
        ):
            self.unet = {}
        transformer = under(self.tensors, *_DENOISER_PREFIXES, "transformer.") or {
            name: tensor for name, tensor in bare.items() if not name.startswith(_NETWORK_PREFIXES)
        }
        self.transformer_config = None if self.unet else _transformer_config(transformer)
        self.transformer = transformer if self.transformer_config else {}
        self.vae = under(self.tensors, "first_stage_model.", "vae.") or bare
        configs = ((name, kind_of(name).config_of(self.vae)) for name in VAE.classes)
        # Of an autoencoder whose tensors tell it. Any other takes its family's.
        self.vae_config = next((config | {"_class_name": name} for name, config in configs if config), None)
        if not self.vae_config and not any(
            name.startswith(("encoder.conv_in.", "decoder.conv_in.")) for name in self.vae
        ):
            self.vae = {}
        self._refuse_other_kinds()

    @property
    def denoiser(self) -> Tensors:
        """The tensors of its UNet or its transformer."""
        return self.unet or self.transformer

    def _refuse_other_kinds(self) -> None:
        if self.denoiser:
            return
        for pattern, kind in _OTHER_KINDS.items():
            if any(map(re.compile(pattern).search, self.tensors)):
                raise SourceError(f"{self.place} is {kind}.")
        if not self.vae or under(self.tensors, "model.", "cond_stage_model.", "conditioner."):
            examples = f" Its tensors have names such as {min(self.tensors)[:100]}." if self.tensors else ""
            raise SourceError(
                f"{self.place} has no Stable Diffusion 1, 2 or XL UNet, and no transformer of Stable "
                f"Diffusion 3, FLUX.1, FLUX.2 klein or Z-Image.{examples}"
            )

    def unused(self) -> list[str]:
        """What lies beside the networks of a whole checkpoint, such as a ControlNet."""
        return [
            name
            for name, tensor in self.tensors.items()
            if tensor.shape
            and not name.startswith(_NETWORK_PREFIXES)
            and not _MARKERS.fullmatch(name)
            and name.removeprefix("transformer.") not in self.denoiser
        ]

    def unet_width(self, *suffixes: str) -> int | None:
        """The input width of the first UNet weight whose name ends so."""
        shapes = (tensor.shape for name, tensor in self.unet.items() if f".{name}".endswith(suffixes))
        return next((shape[1] for shape in shapes if len(shape) > 1), None)

    @property
    def is_xl(self) -> bool:
        """Whether its UNet is conditioned on more than the prompt's tokens and the timestep."""
        return bool(self.unet_width(".label_emb.0.0.weight", ".add_embedding.linear_1.weight"))

    @property
    def has_text_encoder(self) -> bool:
        return bool(under(self.tensors, "cond_stage_model.", "conditioner.embedders."))

    def unet_network(self, config: Config, *, ema: bool) -> Network:
        tensors = unet_tensors(self._ema_unet() if ema else self.unet, config)
        return Network("UNet2DConditionModel", config, tensors, key_of(self.place.fingerprint(), "unet", ema))

    def transformer_network(self, class_name: str, config: Config) -> Network:
        tensors = kind_of(class_name).rename(self.transformer, config, class_name)
        return Network(class_name, config, tensors, key_of(self.place.fingerprint(), TRANSFORMER.name))

    @property
    def latent_channels(self) -> int | None:
        """Those that its full VAE decodes."""
        return size_of(self.vae, "decoder.conv_in.weight", 1)

    def vae_network(self, config: Config) -> Network:
        if not self.vae:
            raise SourceError(
                f"{self.place} has no VAE. Name one in the recipe, such as `vae: {{repo: "
                "stabilityai/sd-vae-ft-mse}`, or stabilityai/sdxl-vae for SDXL."
            )
        config = self.vae_config or config
        class_name = config["_class_name"] if config.get("_class_name") in VAE.classes else VAE.classes[0]
        if class_name == TINY_VAE and not self.vae_config:
            raise SourceError(
                f"{self.place} is a full VAE, and its config is not known. Name its folder instead."
            )
        if self.latent_channels not in (None, wanted := kind_of(class_name).settings(config).latent_channels):
            raise SourceError(
                f"{self.place} is a VAE for other models: its latent_channels is {self.latent_channels}, "
                f"where {wanted} are needed. Choose one for this family."
            )
        tensors = kind_of(class_name).rename(self.vae, config, class_name)
        return Network(class_name, config, tensors, key_of(self.place.fingerprint(), "vae"))

    def networks(self, blueprint: Blueprint, wanted: Collection[str], *, ema: bool) -> dict[str, Network]:
        """Those of a UNet's pipeline. Also clears from the index the text encoders that the file lacks."""
        networks = {}
        encoders = with_role(blueprint.configs, "text_encoder")
        for position, name in enumerate(encoders):
            config, class_name = blueprint.configs[name], class_in(blueprint.index, name) or ""
            tensors = clip_at(self.tensors, position, class_name, config)
            if not tensors and name in wanted:
                raise SourceError(
                    f"{self.place} has no {name}. Use the complete checkpoint. A lone UNet goes under "
                    "`unet`, with its base model as `source`; `publisher init` writes that recipe."
                )
            if not tensors:
                blueprint.index[name] = ABSENT
            elif name in wanted:
                networks[name] = Network(class_name, config, tensors, key_of(self.place.fingerprint(), name))
        if "unet" in wanted:
            networks["unet"] = self.unet_network(blueprint.configs["unet"], ema=ema)
        if "vae" in wanted and "vae" in blueprint.configs:
            networks["vae"] = self.vae_network(blueprint.configs["vae"])
        return networks

    def _ema_unet(self) -> Tensors:
        """The EMA copy of a tensor has its name with the dots left out."""
        averaged = under(self.tensors, "model_ema.diffusion_model")
        if not averaged:
            raise SourceError(
                f"{self.place} has no separate EMA weights. Remove `ema: true`: a pruned or EMA-only file "
                "has one set of weights, which is used by default."
            )
        if missing := [name for name in self.unet if name.replace(".", "") not in averaged]:
            raise SourceError(
                f"The EMA weights of {self.place} are incomplete: {len(missing)} tensors lack one, such as "
                f"{missing[0]}. Remove `ema: true` to use the main weights."
            )
        return {name: averaged[name.replace(".", "")] for name in self.unet}
