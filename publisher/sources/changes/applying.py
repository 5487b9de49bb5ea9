"""Applies a recipe's changes to its source: swaps, LoRAs, embeddings, clip skip, ControlNets and sampling."""

from dataclasses import replace
from typing import Any

from publisher.artifact.manifest import Lineage
from publisher.checkpoint import SAMPLING_FILE, SCHEDULER_FILE, Checkpoint, Network
from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF, control_component
from publisher.families.slots import CONTROLNETS, SLOTS, TEXT_ENCODER
from publisher.recipe.spec import Recipe
from publisher.sources.changes import (
    denoiser_swap,
    embeddings,
    sampling,
    text_encoder_swap,
    text_layers,
    vae_swap,
)
from publisher.sources.changes.controlnets import read_controlnet
from publisher.sources.changes.draft import Draft
from publisher.sources.changes.lora import with_loras
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.config_files import encode
from publisher.sources.formats.embedding_file import read_embeddings
from publisher.sources.formats.lora_file import LoraFile, read_lora
from publisher.sources.formats.pipeline_index import index_entry
from publisher.sources.formats.scheduler_config import with_pipeline_repairs
from publisher.sources.locations import model_files
from publisher.sources.locations.pinning import locate
from publisher.sources.locations.places import Place

# A distilling LoRA at less than this scale is there for its look, and the model still takes its usual steps.
_LEAST_DISTILLING_SCALE = 0.5
_FOR_UNETS = ("controlnets", "embeddings", "clip_skip", "ema", "prediction_type", "zero_terminal_snr")


def refuse_unfit_fields(recipe: Recipe, blueprint: Blueprint) -> None:
    """Refuse the recipe's fields that mean nothing for this kind of model."""
    fields, title = dict(recipe) | dict(recipe.source), blueprint.family().architecture.title
    if given := [name for name in recipe.swaps if name not in blueprint.pipelines.classes]:
        networks = ", ".join(name for name in SLOTS if name in blueprint.configs)
        raise SourceError(f"{title} has no `{given[0]}`. Its networks are: {networks}.")
    for name in _FOR_UNETS if blueprint.pipelines.matches_flow else ():
        if fields[name] or (name == "zero_terminal_snr" and fields[name] is not None):
            raise SourceError(
                f"`{name}` is for Stable Diffusion 1, 2 and XL, and the source is {title}. Remove the field."
            )
    if blueprint.pipelines.matches_flow:
        _require_whole_tokens(recipe, blueprint)


def _require_whole_tokens(recipe: Recipe, blueprint: Blueprint) -> None:
    """A transformer cuts a picture into tokens, each several latents wide."""
    step = blueprint.geometry().pixels_per_latent * blueprint.settings(blueprint.denoiser).latents_per_token
    sizes = {f"The variant {tag}": variant.size for tag, variant in recipe.variants.items()}
    sizes |= {f"Sample {number}": sample.size for number, sample in enumerate(recipe.samples, 1)}
    for owner, size in (sizes | {"`sampling`": recipe.sampling.size}).items():
        if size and any(side % step for side in size):
            raise SourceError(
                f"{owner} has the size {size[0]}x{size[1]}, and {blueprint.family().architecture.title} "
                f"needs multiples of {step}."
            )


def _swap_networks(recipe: Recipe, lineage: Lineage, draft: Draft) -> None:
    blueprint, networks, wanted = draft.blueprint, draft.networks, model_files.networks_wanted(recipe)

    def place_of(name: str) -> Place:
        return locate(recipe.swaps[name], lineage.swaps[name], [name])

    if blueprint.denoiser in recipe.swaps:
        denoiser = denoiser_swap.swapped_denoiser(place_of(blueprint.denoiser), draft, recipe.source)
        networks |= {blueprint.denoiser: denoiser} if blueprint.denoiser in wanted else {}
    for name in TOKENIZER_OF:
        if name in recipe.swaps and name in wanted:
            networks[name] = text_encoder_swap.swapped_text_encoder(place_of(name), name, blueprint)
            blueprint.index[name] = index_entry(networks[name].class_name)
    if latents := draft.said.latents:
        if not blueprint.pipelines.normalizes_latents:
            raise SourceError(
                f"The UNet needs normalized latents ({latents.evidence}), which only SDXL supports."
            )
        blueprint.configs["vae"] = blueprint.configs.get("vae", {}) | latents.value
        if "vae" in networks:
            networks["vae"] = replace(networks["vae"], config=blueprint.configs["vae"])
    if recipe.vae and "vae" in wanted:
        networks["vae"] = vae = vae_swap.swapped_vae(place_of("vae"), blueprint)
        blueprint.index["vae"], blueprint.configs["vae"] = index_entry(vae.class_name), vae.config


def _heed_lora(recipe: Recipe, draft: Draft, lora: LoraFile, scale: float) -> None:
    """A LoRA may distil the model, or have been trained on one that predicts something else."""
    preset, theirs = lora.description.preset, lora.description.prediction
    if preset and scale >= _LEAST_DISTILLING_SCALE:
        draft.said = replace(
            draft.said, preset=replace(preset, evidence=f"a LoRA makes it one ({preset.evidence})")
        )
    ours = sampling.prediction_type(recipe.source, draft.said.prediction)
    ours = ours or draft.blueprint.scheduler.get("prediction_type", "epsilon")
    # Trainers write epsilon unless told otherwise.
    if theirs and theirs.value not in (ours, "epsilon") and not recipe.source.prediction_type:
        raise SourceError(
            f"{lora.place} was trained with {theirs.value} ({theirs.evidence}), and the source is {ours}. "
            "Under `source`, set `prediction_type` to what the merged model predicts."
        )
    has_zero_snr = (
        draft.said.zero_snr.value
        if draft.said.zero_snr
        else draft.blueprint.scheduler.get("rescale_betas_zero_snr")
    )
    if (wanted := lora.description.zero_snr) and not has_zero_snr and recipe.source.zero_terminal_snr is None:
        if ours != "epsilon":
            raise SourceError(
                f"{lora.place} was trained with zero terminal SNR ({wanted.evidence}), and the source was "
                "not. Under `source`, set `zero_terminal_snr` to what the merged model needs."
            )
        draft.blueprint.notes.append(
            "A LoRA was trained with zero terminal SNR, which an epsilon model cannot be sampled with."
        )


def _without_unread_damage(networks: dict[str, Network], blueprint: Blueprint) -> dict[str, Network]:
    # Stable Diffusion 3 reads that layer for its pooled embedding.
    is_unread = blueprint.pipelines.reads_hidden_states and not blueprint.pipelines.matches_flow
    encoder = networks.get(TEXT_ENCODER.name) if is_unread else None
    blanked = encoder and text_layers.blank_damaged_last_layer(encoder)
    if not blanked:
        return networks
    note = "The last layer of text_encoder is damaged or missing. SDXL never reads it, so it is zero here."
    blueprint.notes += [] if note in blueprint.notes else [note]
    return networks | {TEXT_ENCODER.name: blanked}


def with_changes(recipe: Recipe, lineage: Lineage, draft: Draft) -> Checkpoint:
    blueprint = draft.blueprint
    _swap_networks(recipe, lineage, draft)
    vae_swap.require_usable_vae(blueprint)
    networks, architecture = draft.networks, draft.checked_family().architecture
    loras = [
        (read_lora(locate(lora, applied.origin)), lora.scale)
        for lora, applied in zip(recipe.loras, lineage.loras, strict=True)
    ]
    for lora, scale in loras:
        if not blueprint.pipelines.matches_flow:
            _heed_lora(recipe, draft, lora, scale)
        elif lora.embeddings:
            raise SourceError(f"{lora.place} bundles an embedding, which {architecture.title} cannot take.")
    # The source may lack a layer that a LoRA changes, and a LoRA may damage one.
    networks = _without_unread_damage(networks, blueprint)
    if loras:
        networks = _without_unread_damage(with_loras(networks, loras, blueprint.configs), blueprint)
    inversions = [
        embeddings.under_a_free_token(each, blueprint) for lora, _ in loras for each in lora.embeddings
    ]
    for embedding, applied in zip(recipe.embeddings, lineage.embeddings, strict=True):
        inversions += read_embeddings(locate(embedding, applied.origin), embedding.token)
    added_tokens: dict[str, list[str]] = {}
    if inversions:
        networks, added_tokens = embeddings.with_embeddings(networks, inversions, blueprint)
    clip_skip, stated = recipe.clip_skip, draft.said.clip_skip
    # Trainers record the setting for SD2 and SDXL too, and ignore it there.
    if not clip_skip and stated and stated.value > 1 and architecture.clip_skip == 1:
        clip_skip = stated.value
        blueprint.notes.append(
            f"Clip skip {clip_skip} is built in, so do not set it again: {stated.evidence}."
        )
    if clip_skip:
        networks = text_layers.with_clip_skip(networks, clip_skip, architecture)
    draft.networks = networks | {
        control_component(name): read_controlnet(
            locate(location, lineage.controlnets[name], [CONTROLNETS.name]), blueprint
        )
        for name, location in recipe.controlnets.items()
    }
    return Checkpoint(**checkpoint_fields(recipe, draft), added_tokens=added_tokens)


def checkpoint_fields(recipe: Recipe, draft: Draft) -> dict[str, Any]:
    """The fields of the checkpoint, once its scheduler and sampling settings are decided."""
    blueprint, as_read = draft.blueprint, dict(draft.blueprint.scheduler)
    recipe = recipe.model_copy(update={"sampling": recipe.sampling.over(draft.sampling)})
    settings = sampling.decide(recipe, blueprint, draft.said)
    if blueprint.scheduler != as_read:
        blueprint.originals.pop(SCHEDULER_FILE, None)
    task = blueprint.pipelines.tasks[blueprint.index["_class_name"]]
    blueprint.scheduler = with_pipeline_repairs(blueprint.scheduler, blueprint.pipelines, task)
    blueprint.index["scheduler"] = ["diffusers", blueprint.scheduler["_class_name"]]
    files = blueprint.all_files()
    if call_settings := settings.model_dump(exclude_none=True, exclude={"spacing", "sigmas"}):
        files[SAMPLING_FILE] = encode(call_settings)
    return {
        "networks": draft.networks,
        "index": blueprint.index,
        "files": files,
        "family": draft.checked_family().name,
        "geometry": blueprint.geometry(),
        "sampling": settings,
        "originals": blueprint.originals,
        "tokens": embeddings.tokens_in(blueprint),
        "notes": tuple(dict.fromkeys(blueprint.notes)),
    }
