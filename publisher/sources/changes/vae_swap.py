"""The VAE that a recipe puts in place of its source's."""

import re
from dataclasses import replace

import numpy as np

from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.family import LatentSpace
from publisher.families.known import ARCHITECTURES, recognise
from publisher.networks.kinds import settings_of
from publisher.schedulers import Config
from publisher.sources.formats import diffusers_folder
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

LATENT_STATISTICS = ("scaling_factor", "latents_mean", "latents_std")
# The two official VAEs' post_quant_conv are 0.36 apart, and fine-tuning moves one by far less than this.
_NEAR = 0.12


def _latent_space_of(file: SingleFile) -> LatentSpace | None:
    """That of a file's VAE, where its UNet or its weights tell."""
    if file.unet:
        return recognise(
            {"addition_embed_type": file.is_xl and "text_time", "text_encoder": True}
        ).architecture.latent_space
    layer = file.vae.get("post_quant_conv.weight")
    weights = layer.read().astype(np.float64).ravel() if layer and layer.shape == (4, 4, 1, 1) else np.inf
    spaces = (
        architecture.latent_space
        for architecture in ARCHITECTURES.values()
        if architecture.latent_space.post_quant_conv
    )
    return next(
        (each for each in spaces if np.linalg.norm(weights - np.array(each.post_quant_conv)) < _NEAR), None
    )


def _require_space(place: Place, found: LatentSpace | None, wanted: LatentSpace) -> None:
    if found and found != wanted:
        raise SourceError(
            f"{place} is a VAE for other models: for {found.title}, where the source needs one "
            f"for {wanted.title}. Name one for this family in `vae`."
        )


def _is_tiny(class_name: str) -> bool:
    """Such an autoencoder takes scaled latents, and has no scale that could show which models it is for."""
    return bool(settings_of(class_name, {}).scaling_factor == 1)


def require_usable_vae(blueprint: Blueprint) -> None:
    """Refuse a tiny autoencoder where the denoiser's latents are not scaled as it expects."""
    if _is_tiny(blueprint.class_of("vae")) and blueprint.task == "editing":
        raise SourceError(
            "An editing model takes its picture as unscaled latents, which a tiny autoencoder does not give. "
            "Name a full VAE in `vae`."
        )
    if _is_tiny(blueprint.class_of("vae")) and blueprint.configs.get("vae", {}).get("latents_mean"):
        raise SourceError(
            "The UNet normalizes its latents, as no tiny autoencoder does. Name a full VAE in `vae`."
        )


def _require_fitting_tiny(place: Place, original: Config, space: LatentSpace) -> None:
    if original.get("latents_mean"):
        raise SourceError(
            f"{place} is a tiny autoencoder, and the source normalizes its latents as none does."
        )
    files = [place] if place.is_file() else model_files.weight_files(diffusers_folder.vae_folder(place))
    words = {word for name in model_files.own_names(place) for word in re.split(r"[^a-z0-9]", name.lower())}
    spaces, hashes = [each.latent_space for each in ARCHITECTURES.values()], {file.sha256() for file in files}
    found = [each for each in spaces if each.tiny[1] in hashes] or [
        each for each in spaces if each.tiny[0] in words
    ]
    _require_space(place, space if space in found else next(iter(found), None), space)


def swapped_vae(place: Place, blueprint: Blueprint) -> Network:
    """The VAE at the place, if it fits the source. A bare file takes the config of the one it replaces."""
    original, space = blueprint.configs.get("vae", {}), blueprint.family().architecture.latent_space
    if place.is_file():
        file = SingleFile(place)
        if not file.vae:
            raise SourceError(f"`vae` names {place}, which holds no VAE.")
        _require_space(place, _latent_space_of(file), space)
        vae = file.vae_network(original)
    else:
        vae = diffusers_folder.read_vae(place)
    if original.get("latents_mean") and vae.config.get("scaling_factor") == space.scaling_factor:
        # Playground has SDXL's VAE, and only normalizes its latents in another way.
        vae = replace(vae, config=vae.config | {key: original.get(key) for key in LATENT_STATISTICS})
    theirs, ours = settings_of(vae.class_name, vae.config), settings_of(blueprint.class_of("vae"), original)
    wanted = {"latent_channels": blueprint.latent_channels}
    if _is_tiny(vae.class_name):
        _require_fitting_tiny(place, original, space)
    else:
        is_known = original and not _is_tiny(blueprint.class_of("vae"))
        wanted["scaling_factor"] = (ours if is_known else space).scaling_factor
    for field, value in wanted.items():
        if getattr(theirs, field) != value:
            raise SourceError(
                f"{place} is a VAE for other models: its {field} is {getattr(theirs, field)}, and the "
                f"source's is {value}. Choose one for this family. If only its config is wrong, name its "
                "weights file."
            )
    return vae
