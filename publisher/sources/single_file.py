"""A checkpoint in one file with the original tensor names, as trainers and merge tools leave it."""

import re
from collections.abc import Collection

from publisher.cache import key_of
from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.sources import naming
from publisher.sources.configs import ABSENT, Blueprint, Config, class_in
from publisher.sources.places import Place
from publisher.sources.tensors import Tensors, under
from publisher.sources.weights_file import read_weights

# Left by torch.compile, by DataParallel and by flattening a .ckpt.
_WRAPPING = re.compile(r"^(state_dict\.|module\.)+|_orig_mod\.")
_QUANTIZATION = re.compile(r"scaled_fp8|\.(scale_weight|weight_scale|absmax|quant_state|comfy_quant)\b")
_OTHER_KINDS = {
    r"lora_(up|down|[AB])\b|lora\.(up|down)\.|hada_w1|lokr_w1": "a LoRA. List it under `loras` in the recipe",
    r"input_hint_block|controlnet_cond_embedding": "a ControlNet, which is not supported",
    r"^(emb_params|clip_[lg])$": "a textual inversion, not a checkpoint",
    r"^down_blocks\.": "a lone UNet from a diffusers folder. Name the folder that holds model_index.json",
    r"(double|joint)_blocks\.": "a Flux or Stable Diffusion 3 model, which is not supported",
}


class SingleFile:
    def __init__(self, place: Place) -> None:
        contents = read_weights(place)
        self.place, self.metadata = place, contents.metadata
        self.tensors = {_WRAPPING.sub("", name): tensor for name, tensor in contents.tensors.items()}
        self.unet = under(self.tensors, "model.diffusion_model.", "diffusion_model.")
        if not self.unet and any(name.startswith("output_blocks.") for name in self.tensors):
            self.unet = self.tensors
        if not any(name.startswith("output_blocks.") for name in self.unet):
            self.unet = {}
        self.vae = under(self.tensors, "first_stage_model.", "vae.") or self.tensors
        if not any(name.startswith(("encoder.conv_in.", "decoder.conv_in.")) for name in self.vae):
            self.vae = {}
        self._refuse_other_kinds()

    def _refuse_other_kinds(self) -> None:
        if any(map(_QUANTIZATION.search, self.tensors)):
            raise SourceError(f"{self.place} is quantized. Use the fp32, fp16 or bf16 file.")
        if self.unet:
            return
        for pattern, kind in _OTHER_KINDS.items():
            if any(map(re.compile(pattern).search, self.tensors)):
                raise SourceError(f"{self.place} is {kind}.")
        if not self.vae or under(self.tensors, "model.", "cond_stage_model.", "conditioner."):
            examples = f" Its tensors have names such as {min(self.tensors)[:100]}." if self.tensors else ""
            raise SourceError(f"{self.place} has no Stable Diffusion 1, 2 or XL UNet.{examples}")

    def unet_width(self, suffix: str) -> int | None:
        """The input width of the first UNet weight whose name ends so."""
        shapes = (tensor.shape for name, tensor in self.unet.items() if name.endswith(suffix))
        return next((shape[1] for shape in shapes if len(shape) > 1), None)

    def vae_network(self, config: Config) -> Network:
        if not self.vae:
            raise SourceError(
                f"{self.place} has no VAE. Name one in the recipe, such as `vae: {{repo: "
                "stabilityai/sd-vae-ft-mse}`, or stabilityai/sdxl-vae for SDXL."
            )
        tensors = naming.vae_tensors(self.vae, config)
        return Network("AutoencoderKL", config, tensors, key_of(self.place.fingerprint(), "vae"))

    def networks(self, blueprint: Blueprint, wanted: Collection[str], *, ema: bool) -> dict[str, Network]:
        """Also clears from the index the text encoders that the file lacks."""
        networks = {}
        encoders = [name for name in blueprint.configs if name.startswith("text_encoder")]
        for position, name in enumerate(encoders):
            config, class_name = blueprint.configs[name], class_in(blueprint.index, name) or ""
            tensors = self._text_encoder(position, config, class_name)
            if not tensors and name in wanted:
                raise SourceError(
                    f"{self.place} has no {name}. Use the complete checkpoint, or list what it has in "
                    "`components`."
                )
            if not tensors:
                blueprint.index[name] = ABSENT
            elif name in wanted:
                networks[name] = Network(class_name, config, tensors, key_of(self.place.fingerprint(), name))
        unet = self._ema_unet() if ema else self.unet
        if "unet" in wanted:
            config = blueprint.configs["unet"]
            fingerprint = key_of(self.place.fingerprint(), "unet", ema)
            networks["unet"] = Network(
                "UNet2DConditionModel", config, naming.unet_tensors(unet, config), fingerprint
            )
        if "vae" in wanted and "vae" in blueprint.configs:
            networks["vae"] = self.vae_network(blueprint.configs["vae"])
        return networks

    def _text_encoder(self, position: int, config: Config, class_name: str) -> Tensors:
        prefixes = ["cond_stage_model."] if position == 0 else []
        stored = under(self.tensors, *prefixes, f"conditioner.embedders.{position}.")
        # A merge of two families carries both kinds of encoder, and the config says which is meant.
        width = config.get("hidden_size")
        candidates = [
            naming.clip_tensors(under(stored, "transformer.")),
            naming.open_clip_tensors(under(stored, "model.")),
        ]
        tensors = max(candidates, key=lambda found: (_clip_width(found) == width, len(found)))
        # SD2's files hold a last layer that the model never uses.
        tensors = naming.first_layers(tensors, config.get("num_hidden_layers", 12))
        kept = ("text_model.", "text_projection.") if class_name.endswith("Projection") else "text_model."
        return {name: tensor for name, tensor in tensors.items() if name.startswith(kept)}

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


def _clip_width(tensors: Tensors) -> int | None:
    norm = tensors.get("text_model.final_layer_norm.weight")
    return norm.shape[0] if norm and norm.shape else None
