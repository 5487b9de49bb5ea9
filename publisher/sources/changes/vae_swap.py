"""The VAE that a recipe puts in place of its source's."""

import re
from dataclasses import replace

import numpy as np

from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.family import LatentSpace
from publisher.families.known import ARCHITECTURES, recognise
from publisher.families.slots import TINY_VAE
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


def _spaces() -> list[LatentSpace]:
    return [architecture.latent_space for architecture in ARCHITECTURES.values()]


def _latent_space_of(file: SingleFile) -> LatentSpace | None:
    """That of a file's VAE, where its denoiser, its hash or its weights tell."""
    if file.transformer_config:
        return recognise(file.transformer_config).architecture.latent_space
    if file.unet:
        return recognise(
            {"addition_embed_type": file.is_xl and "text_time", "text_encoder": True}
        ).architecture.latent_space
    layer = file.vae.get("post_quant_conv.weight")
    if not layer or layer.shape != (4, 4, 1, 1):
        return next((each for each in _spaces() if file.place.sha256() in each.files), None)
    weights = layer.read().astype(np.float64).ravel()
    known = (each for each in _spaces() if each.post_quant_conv)
    return next(
        (each for each in known if np.linalg.norm(weights - np.array(each.post_quant_conv)) < _NEAR), None
    )


def _words_in(place: Place) -> set[str]:
    return {word for name in model_files.own_names(place) for word in re.split(r"[^a-z0-9]", name.lower())}


def _space_by_name(place: Place, wanted: LatentSpace) -> LatentSpace | None:
    """The VAEs of FLUX.1 and Stable Diffusion 3 differ in no tensor's name or shape."""
    words = _words_in(place)
    named = [each for each in _spaces() if wanted.words and words.intersection(each.words)]
    return wanted if wanted in named else next(iter(named), None)


def _require_space(place: Place, found: LatentSpace | None, wanted: LatentSpace) -> None:
    if found and found != wanted:
        raise SourceError(
            f"{place} is a VAE for other models: for {found.title}, where the source needs one "
            f"for {wanted.title}. Name one for this family in `vae`."
        )


def require_usable_vae(blueprint: Blueprint) -> None:
    """Refuse a tiny autoencoder where the denoiser's latents are not scaled as it expects."""
    if blueprint.class_of("vae") == TINY_VAE and blueprint.task == "editing":
        raise SourceError(
            "An editing model takes its picture as unscaled latents, which a tiny autoencoder does not give. "
            "Name a full VAE in `vae`."
        )
    if blueprint.class_of("vae") == TINY_VAE and blueprint.configs.get("vae", {}).get("latents_mean"):
        raise SourceError(
            "The UNet normalizes its latents, as no tiny autoencoder does. Name a full VAE in `vae`."
        )


def _require_fitting_tiny(place: Place, original: Config, space: LatentSpace) -> None:
    """It takes scaled latents, and has no scale that could show which models it is for."""
    if original.get("latents_mean"):
        raise SourceError(
            f"{place} is a tiny autoencoder, and the source normalizes its latents as none does."
        )
    files = (
        [place] if place.is_file() else model_files.weight_files(diffusers_folder.slot_folder(place, "vae"))
    )
    words, hashes = _words_in(place) - {""}, {file.sha256() for file in files}
    found = [each for each in _spaces() if each.tiny[1] in hashes] or [
        each for each in _spaces() if each.tiny[0] in words
    ]
    _require_space(place, space if space in found else next(iter(found), None), space)


def swapped_vae(place: Place, blueprint: Blueprint) -> Network:
    """The VAE at the place, if it fits the source. A bare file takes the config of the one it replaces."""
    original, space = blueprint.configs.get("vae", {}), blueprint.family().architecture.latent_space
    if place.is_file():
        file = SingleFile(place)
        if not file.vae:
            raise SourceError(f"`vae` names {place}, which holds no VAE.")
        _require_space(place, _latent_space_of(file) or _space_by_name(place, space), space)
        vae = file.vae_network(original)
        blueprint.notes += [] if file.denoiser else file.notes
    else:
        vae = diffusers_folder.read_vae(place)
    if vae.class_name not in blueprint.pipelines.classes["vae"]:
        raise SourceError(
            f"{place} is a VAE for other models: it is an {vae.class_name}, and the source needs an "
            f"{blueprint.pipelines.classes['vae'][0]}. Choose one for this family."
        )
    if original.get("latents_mean") and vae.config.get("scaling_factor") == space.scaling_factor:
        # Playground has SDXL's VAE, and only normalizes its latents in another way.
        vae = replace(vae, config=vae.config | {key: original.get(key) for key in LATENT_STATISTICS})
    theirs, ours = settings_of(vae.class_name, vae.config), settings_of(blueprint.class_of("vae"), original)
    wanted: dict[str, float] = {"latent_channels": blueprint.latent_channels}
    if vae.class_name == TINY_VAE:
        _require_fitting_tiny(place, original, space)
        if blueprint.pipelines.matches_flow:
            vae = replace(vae, config={"shift_factor": 0.0} | vae.config)
    else:
        is_known = original and blueprint.class_of("vae") != TINY_VAE
        wanted["scaling_factor"] = (ours if is_known else space).scaling_factor
        if is_known and blueprint.pipelines.matches_flow:
            wanted["shift_factor"] = ours.shift_factor
    for field, value in wanted.items():
        if getattr(theirs, field) != value:
            raise SourceError(
                f"{place} is a VAE for other models: its {field} is {getattr(theirs, field)}, and the "
                f"source's is {value}. Choose one for this family. If only its config is wrong, name its "
                "weights file."
            )
    return vae
