"""A recipe's source and its changes, put together as one checkpoint."""

from publisher.artifact.manifest import Lineage
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint, Network
from publisher.errors import SourceError
from publisher.families import FAMILIES, NETWORK_OF
from publisher.recipe.spec import Recipe
from publisher.sources import changes, configs, detection, folders, layout, onnx_pipeline
from publisher.sources.archives import unpacked
from publisher.sources.configs import Blueprint
from publisher.sources.detection import Prediction
from publisher.sources.lora import with_loras
from publisher.sources.pinning import locate, locate_config, source_networks
from publisher.sources.places import Place, reporting_file_errors
from publisher.sources.single_file import SingleFile

_NEED_WEIGHTS = ("vae", "loras", "clip_skip")


def assemble(recipe: Recipe, lineage: Lineage) -> Checkpoint:
    with reporting_file_errors():
        place = unpacked(locate(recipe.source, lineage.source, source_networks(recipe)))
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
    fields = dict(recipe) | dict(recipe.source)
    if given := [name for name in (*_NEED_WEIGHTS, "scheduler", "prediction_type", "ema") if fields[name]]:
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
    return (configs.licences(root) if root else {}) | ({} if place.is_file() else configs.licences(place))


def _complete(recipe: Recipe, blueprint: Blueprint, folder: Place) -> str:
    """Add a pipeline folder's licence and the recipe's scheduler, and give its family."""
    blueprint.files |= _upstream_licences(recipe, folder)
    kind = blueprint.scheduler.get("prediction_type")
    stated = Prediction(str(kind), f"its {SCHEDULER_FILE} says so") if kind else None
    blueprint.set_scheduler(changes.scheduler_for(recipe, blueprint.scheduler, stated, zero_snr=False))
    _require_components(recipe, folder, list(blueprint.configs))
    official = (family.name for family in FAMILIES.values() if family.repo == recipe.source.repo)
    return _family(recipe.source.family or next(official, None), blueprint, folder)


def _from_export(recipe: Recipe, lineage: Lineage, folder: Place) -> Checkpoint:
    if given := [name for name in (*_NEED_WEIGHTS, "samples") if getattr(recipe, name)]:
        raise SourceError(
            f"{folder} is an ONNX pipeline, and `{given[0]}` needs the checkpoint that it was made from."
        )
    source = recipe.source
    config_folder = locate_config(source.config, lineage.config) if source.config else None
    blueprint = onnx_pipeline.read_blueprint(folder, source.family, config_folder)
    family = _complete(recipe, blueprint, folder)
    networks, graphs = onnx_pipeline.read_graphs(recipe, folder, blueprint.configs)
    return onnx_pipeline.Export(networks, blueprint.index, blueprint.files, family, graphs)


def _from_pipeline(recipe: Recipe, lineage: Lineage, folder: Place) -> Checkpoint:
    blueprint = configs.read_blueprint(folder, safety_checker="safety_checker" in source_networks(recipe))
    family = _complete(recipe, blueprint, folder)
    networks = {
        name: folders.read_network(folder / name, name, blueprint.index[name][1], config)
        for name, config in blueprint.configs.items()
        if name in source_networks(recipe)
    }
    return _changed(recipe, lineage, blueprint, networks, family)


def _from_single_file(recipe: Recipe, lineage: Lineage, place: Place) -> Checkpoint:
    source, file = recipe.source, SingleFile(place)
    config_folder = locate_config(source.config, lineage.config) if source.config else None
    licences = _upstream_licences(recipe, place)
    if not file.unet:
        _refuse_pipeline_fields(recipe, place)
        vae = file.vae_network(detection.lone_vae_config(file, source, config_folder))
        return Checkpoint({"vae": vae}, None, licences, None)
    blueprint, family = detection.blueprint_for(file, source, config_folder)
    blueprint.files |= licences
    stated, zero_snr = detection.stated_prediction(file), "ztsnr" in file.tensors
    blueprint.set_scheduler(changes.scheduler_for(recipe, blueprint.scheduler, stated, zero_snr=zero_snr))
    _require_components(recipe, place, list(blueprint.configs))
    family = _family(family or lineage.family, blueprint, config_folder or place)
    networks = file.networks(blueprint, source_networks(recipe), ema=source.ema)
    return _changed(recipe, lineage, blueprint, networks, family)


def _family(named: str | None, blueprint: Blueprint, folder: Place) -> str:
    found = configs.family_of(blueprint)
    if named and configs.architecture_of(named) != configs.architecture_of(found):
        raise SourceError(f"{folder} describes {FAMILIES[found].title}, not {named}. Correct `family`.")
    return named if named and found != "sd15-inpaint" else found


def _changed(
    recipe: Recipe, lineage: Lineage, blueprint: Blueprint, networks: dict[str, Network], family: str
) -> Checkpoint:
    if recipe.vae and lineage.vae and "vae" in layout.networks_wanted(recipe):
        place = locate(recipe.vae, lineage.vae, ["vae"])
        networks["vae"] = changes.swapped_vae(place, blueprint.configs.get("vae", {}))
        blueprint.index["vae"] = ["diffusers", "AutoencoderKL"]
    if recipe.loras:
        pinned = zip(recipe.loras, lineage.loras, strict=True)
        loras = [(locate(lora, applied.origin), lora.scale) for lora, applied in pinned]
        networks = with_loras(networks, loras, blueprint.configs)
    if recipe.clip_skip:
        networks = changes.with_clip_skip(networks, recipe.clip_skip, family)
    return Checkpoint(networks, blueprint.index, blueprint.files, family)
