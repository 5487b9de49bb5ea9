"""A recipe's source and its changes, put together as one checkpoint."""

from dataclasses import dataclass, replace
from typing import Any

from publisher import events
from publisher.artifact.manifest import Lineage
from publisher.checkpoint import SAMPLING_FILE, SCHEDULER_FILE, Checkpoint, Network
from publisher.errors import SourceError
from publisher.families import FAMILIES, NETWORK_OF
from publisher.recipe.spec import Recipe
from publisher.sources import (
    detection,
    embeddings,
    folders,
    layout,
    onnx_pipeline,
    sampling,
    swaps,
    text_layers,
)
from publisher.sources.archives import unpacked
from publisher.sources.blueprint import Blueprint, architecture_of, family_of, licences, read_blueprint
from publisher.sources.config_files import encode
from publisher.sources.description import Description, describe_file, describe_name, describe_scheduler
from publisher.sources.embedding_file import read_embeddings
from publisher.sources.lora import with_loras
from publisher.sources.lora_file import Lora, read_lora
from publisher.sources.pinning import locate, locate_config, source_networks
from publisher.sources.places import Place, reporting_file_errors
from publisher.sources.scheduler_config import with_pipeline_repairs
from publisher.sources.single_file import SingleFile

_NEED_WEIGHTS = ("unet", "vae", "loras", "embeddings", "clip_skip")
_NEED_A_PIPELINE = (*_NEED_WEIGHTS, "scheduler", "sampling", "prediction_type", "zero_terminal_snr", "ema")
# A distilling LoRA at less than this scale is there for its look, and the model still takes its usual steps.
_LEAST_DISTILLING_SCALE = 0.5


@dataclass
class _Pipeline:
    """A source on its way to a checkpoint. `family` is the one that it is named as, if any."""

    place: Place
    blueprint: Blueprint
    networks: dict[str, Network]
    said: Description
    family: str | None


def assemble(recipe: Recipe, lineage: Lineage) -> Checkpoint:
    with reporting_file_errors():
        checkpoint = _assemble(recipe, lineage)
    for note in checkpoint.notes:
        events.notice(f"{recipe.name}: {note}")
    return checkpoint


def _assemble(recipe: Recipe, lineage: Lineage) -> Checkpoint:
    place = unpacked(locate(recipe.source, lineage.source, source_networks(recipe)))
    if recipe.source.ema and recipe.unet:
        raise SourceError("`ema` chooses among the source's UNets, and `unet` replaces them. Remove one.")
    if place.is_file():
        return _from_single_file(recipe, lineage, place)
    if recipe.source.ema:
        raise SourceError(f"{place} is a folder, which has no separate EMA weights. Remove `ema: true`.")
    if layout.is_pipeline(place) and layout.is_export(place):
        return _from_export(recipe, lineage, place)
    if recipe.source.config:
        raise SourceError(f"{place} is a folder with configs of its own. `config` is for single files.")
    if layout.is_pipeline(place):
        return _from_pipeline(recipe, lineage, place)
    _refuse_pipeline_fields(recipe, place)
    return Checkpoint({"vae": folders.read_vae(place)}, None, _upstream_licences(recipe, place), None)


def _refuse_pipeline_fields(recipe: Recipe, place: Place) -> None:
    fields = dict(recipe) | dict(recipe.source) | {"sampling": recipe.sampling.given()}
    if given := [name for name in _NEED_A_PIPELINE if fields[name]]:
        raise SourceError(f"{place} is a lone VAE, to which `{given[0]}` does not apply. Remove the field.")
    _require_components(recipe, place, ["vae"])


def _require_components(recipe: Recipe, place: Place, networks: list[str]) -> None:
    available = [component for component, network in NETWORK_OF.items() if network in networks]
    if missing := [component for component in recipe.components or () if component not in available]:
        raise SourceError(
            f"{place} has no {missing[0]}. For `components`, choose from: {', '.join(available)}."
        )


def _upstream_licences(recipe: Recipe, place: Place) -> dict[str, bytes]:
    """A licence that merely lies beside a local file may be another model's."""
    root = Place(place.store) if recipe.source.repo else None
    return (licences(root) if root else {}) | ({} if place.is_file() else licences(place))


def _of_folder(recipe: Recipe, folder: Place, blueprint: Blueprint) -> _Pipeline:
    blueprint.files |= _upstream_licences(recipe, folder)
    _require_components(recipe, folder, list(blueprint.configs))
    official = (family.name for family in FAMILIES.values() if family.repo == recipe.source.repo)
    said = describe_name(folder).over(describe_scheduler(blueprint.scheduler))
    return _Pipeline(folder, blueprint, {}, said, recipe.source.family or next(official, None))


def _from_export(recipe: Recipe, lineage: Lineage, folder: Place) -> Checkpoint:
    if given := [name for name in (*_NEED_WEIGHTS, "samples") if getattr(recipe, name)]:
        raise SourceError(
            f"{folder} is an ONNX pipeline, and `{given[0]}` needs the checkpoint that it was made from."
        )
    source = recipe.source
    config_folder = locate_config(source.config, lineage.config) if source.config else None
    pipeline = _of_folder(recipe, folder, onnx_pipeline.read_blueprint(folder, source.family, config_folder))
    pipeline.networks, graphs = onnx_pipeline.read_graphs(recipe, folder, pipeline.blueprint.configs)
    return onnx_pipeline.Export(**_finished(recipe, pipeline), graphs=graphs)


def _from_pipeline(recipe: Recipe, lineage: Lineage, folder: Place) -> Checkpoint:
    blueprint = read_blueprint(folder, safety_checker="safety_checker" in source_networks(recipe))
    pipeline = _of_folder(recipe, folder, blueprint)
    _family(pipeline)  # Before any weights are downloaded.
    pipeline.networks = {
        name: folders.read_network(folder / name, name, blueprint.index[name][1], config)
        for name, config in blueprint.configs.items()
        if name in source_networks(recipe)
    }
    return _changed(recipe, lineage, pipeline)


def _from_single_file(recipe: Recipe, lineage: Lineage, place: Place) -> Checkpoint:
    source, file = recipe.source, SingleFile(place)
    config_folder = locate_config(source.config, lineage.config) if source.config else None
    if not file.unet:
        _refuse_pipeline_fields(recipe, place)
        vae = file.vae_network(detection.lone_vae_config(file, source, config_folder))
        return Checkpoint({"vae": vae}, None, _upstream_licences(recipe, place), None)
    blueprint, family = detection.blueprint_for(file, source, config_folder)
    blueprint.files |= _upstream_licences(recipe, place)
    _require_components(recipe, place, list(blueprint.configs))
    wanted, said = source_networks(recipe), describe_file(file)
    beside = layout.web_ui_vae(place) if "vae" in wanted else None
    networks = file.networks(blueprint, wanted - {"vae"} if beside else wanted, ema=source.ema)
    if beside:
        networks["vae"] = swaps.swapped_vae(beside, blueprint)
        blueprint.notes.append(f"Its VAE is {beside.path.name}, which lies beside it, as in web UIs.")
    if config_folder:
        # A folder made for this model knows its size better than metadata does.
        said = replace(said, size=None)
    configured = describe_scheduler(blueprint.scheduler).prediction
    if (
        (config_folder or source.family)
        and configured
        and configured.firm
        and not (said.prediction and said.prediction.firm)
    ):
        # The recipe chose this config, so it counts before metadata.
        said = replace(said, prediction=replace(configured, firm=False))
    if unused := file.unused():
        blueprint.notes.append(
            f"{len(unused)} of the file's tensors belong to no network of the pipeline and are left out, "
            f"such as {unused[0][:100]}."
        )
    pipeline = _Pipeline(config_folder or place, blueprint, networks, said, family or lineage.family)
    return _changed(recipe, lineage, pipeline)


def _family(pipeline: _Pipeline) -> str:
    named, found = pipeline.family, family_of(pipeline.blueprint)
    if named and architecture_of(named) != architecture_of(found):
        raise SourceError(
            f"{pipeline.place} describes {FAMILIES[found].title}, not {named}. Correct `family`."
        )
    return named if named and "sd15-inpaint" not in (named, found) else found


def _swap_networks(recipe: Recipe, lineage: Lineage, pipeline: _Pipeline) -> None:
    blueprint, networks, wanted = pipeline.blueprint, pipeline.networks, layout.networks_wanted(recipe)
    if recipe.unet and lineage.unet:
        place = locate(recipe.unet, lineage.unet, ["unet"])
        unet, pipeline.said = swaps.swapped_unet(place, blueprint, pipeline.said)
        networks |= {"unet": unet} if "unet" in wanted else {}
    if latents := pipeline.said.latents:
        if "XL" not in blueprint.index["_class_name"]:
            raise SourceError(
                f"The UNet needs normalized latents ({latents.evidence}), which only SDXL supports."
            )
        blueprint.configs["vae"] = blueprint.configs.get("vae", {}) | latents.value
        if "vae" in networks:
            networks["vae"] = replace(networks["vae"], config=blueprint.configs["vae"])
    if recipe.vae and lineage.vae and "vae" in wanted:
        networks["vae"] = swaps.swapped_vae(locate(recipe.vae, lineage.vae, ["vae"]), blueprint)
        blueprint.index["vae"] = ["diffusers", "AutoencoderKL"]


def _heed_lora(recipe: Recipe, pipeline: _Pipeline, lora: Lora, scale: float) -> None:
    """A LoRA may distil the model, or have been trained on one that predicts something else."""
    preset, theirs = lora.description.preset, lora.description.prediction
    if preset and scale >= _LEAST_DISTILLING_SCALE:
        pipeline.said = replace(
            pipeline.said, preset=replace(preset, evidence=f"a LoRA makes it one ({preset.evidence})")
        )
    ours = sampling.prediction_type(recipe.source, pipeline.said.prediction)
    ours = ours or pipeline.blueprint.scheduler.get("prediction_type", "epsilon")
    # Trainers write epsilon unless told otherwise.
    if theirs and theirs.value not in (ours, "epsilon") and not recipe.source.prediction_type:
        raise SourceError(
            f"{lora.place} was trained with {theirs.value} ({theirs.evidence}), and the source is {ours}. "
            "Under `source`, set `prediction_type` to what the merged model predicts."
        )
    has_zero_snr = (
        pipeline.said.zero_snr.value
        if pipeline.said.zero_snr
        else pipeline.blueprint.scheduler.get("rescale_betas_zero_snr")
    )
    if (wanted := lora.description.zero_snr) and not has_zero_snr and recipe.source.zero_terminal_snr is None:
        if ours != "epsilon":
            raise SourceError(
                f"{lora.place} was trained with zero terminal SNR ({wanted.evidence}), and the source was "
                "not. Under `source`, set `zero_terminal_snr` to what the merged model needs."
            )
        pipeline.blueprint.notes.append(
            "A LoRA was trained with zero terminal SNR, which an epsilon model cannot be sampled with."
        )


def _without_unread_damage(
    networks: dict[str, Network], family: str, blueprint: Blueprint
) -> dict[str, Network]:
    encoder = networks.get("text_encoder") if family == "sdxl-base" else None
    if not (blanked := encoder and text_layers.blank_damaged_last_layer(encoder)):
        return networks
    note = "The last layer of text_encoder is damaged or missing. SDXL never reads it, so it is zero here."
    blueprint.notes += [] if note in blueprint.notes else [note]
    return networks | {"text_encoder": blanked}


def _changed(recipe: Recipe, lineage: Lineage, pipeline: _Pipeline) -> Checkpoint:
    blueprint = pipeline.blueprint
    _swap_networks(recipe, lineage, pipeline)
    networks, family = pipeline.networks, _family(pipeline)
    loras = [
        (read_lora(locate(lora, applied.origin)), lora.scale)
        for lora, applied in zip(recipe.loras, lineage.loras, strict=True)
    ]
    for lora, scale in loras:
        _heed_lora(recipe, pipeline, lora, scale)
    # The source may lack a layer that a LoRA changes, and a LoRA may damage one.
    networks = _without_unread_damage(networks, family, blueprint)
    if loras:
        networks = _without_unread_damage(with_loras(networks, loras, blueprint.configs), family, blueprint)
    inversions = [
        embeddings.under_a_free_token(each, blueprint) for lora, _ in loras for each in lora.embeddings
    ]
    for embedding, applied in zip(recipe.embeddings, lineage.embeddings, strict=True):
        inversions += read_embeddings(locate(embedding, applied.origin), embedding.token)
    added_tokens: dict[str, list[str]] = {}
    if inversions:
        networks, added_tokens = embeddings.with_embeddings(networks, inversions, blueprint)
    clip_skip, stated = recipe.clip_skip, pipeline.said.clip_skip
    # Trainers record the setting for SD2 and SDXL too, and ignore it there.
    if not clip_skip and stated and stated.value > 1 and architecture_of(family) == "sd1":
        clip_skip = stated.value
        blueprint.notes.append(
            f"Clip skip {clip_skip} is built in, so do not set it again: {stated.evidence}."
        )
    if clip_skip:
        networks = text_layers.with_clip_skip(networks, clip_skip, family)
    pipeline.networks = networks
    return Checkpoint(**_finished(recipe, pipeline), added_tokens=added_tokens)


def _finished(recipe: Recipe, pipeline: _Pipeline) -> dict[str, Any]:
    """The fields of the checkpoint, once its scheduler and sampling settings are decided."""
    blueprint, as_read = pipeline.blueprint, dict(pipeline.blueprint.scheduler)
    settings = sampling.decide(recipe, blueprint, pipeline.said)
    if blueprint.scheduler != as_read:
        blueprint.originals.pop(SCHEDULER_FILE, None)
    blueprint.scheduler = with_pipeline_repairs(blueprint.scheduler, blueprint.index["_class_name"])
    blueprint.index["scheduler"] = ["diffusers", blueprint.scheduler["_class_name"]]
    files = blueprint.all_files()
    if call_settings := settings.model_dump(exclude_none=True, exclude={"spacing", "sigmas"}):
        files[SAMPLING_FILE] = encode(call_settings)
    return {
        "networks": pipeline.networks,
        "index": blueprint.index,
        "files": files,
        "family": _family(pipeline),
        "sampling": settings,
        "originals": blueprint.originals,
        "tokens": embeddings.tokens_in(blueprint),
        "notes": tuple(blueprint.notes),
    }
