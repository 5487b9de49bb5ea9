"""Opens a recipe's source, in whichever form it has, as a checkpoint."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from publisher import events
from publisher.artifact.manifest import Lineage
from publisher.checkpoint import Checkpoint, Geometry, Network
from publisher.errors import SourceError
from publisher.families.components import NETWORK_OF
from publisher.families.known import FAMILIES
from publisher.families.slots import CONTROLNETS, SWAPPABLE, TRANSFORMER, VAE
from publisher.networks.kinds import settings_of
from publisher.recipe.spec import Recipe
from publisher.sources.changes import relatives, vae_swap
from publisher.sources.changes.applying import checkpoint_fields, refuse_unfit_fields, with_changes
from publisher.sources.changes.draft import Draft
from publisher.sources.formats import detection, diffusers_folder, onnx_pipeline, text_encoder_file
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.blueprint_reading import licences, read_blueprint
from publisher.sources.formats.description import (
    Description,
    describe_file,
    describe_name,
    describe_scheduler,
)
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.archives import unpacked
from publisher.sources.locations.pinning import locate, locate_config, source_networks
from publisher.sources.locations.places import Place, reporting_file_errors

_NEED_WEIGHTS = (*SWAPPABLE, "controlnets", "loras", "embeddings", "clip_skip")
_NEED_A_PIPELINE = (*_NEED_WEIGHTS, "scheduler", "sampling", "prediction_type", "zero_terminal_snr", "ema")

# Gives a copy of an export's draft whose networks have their tensors, or raises UnrecognisedExport.
ReadBack = Callable[[Draft, Mapping[str, onnx_pipeline.ExportedGraph]], Draft]


def open_checkpoint(recipe: Recipe, lineage: Lineage, read_back: ReadBack | None = None) -> Checkpoint:
    """Download what the recipe needs, as `lineage` pins it, and apply the recipe's changes.

    An export needs `read_back`, which is the builder's because it runs networks.
    """
    with reporting_file_errors():
        checkpoint = _open(recipe, lineage, read_back)
    for note in checkpoint.notes:
        events.notice(f"{recipe.name}: {note}")
    return checkpoint


def _open(recipe: Recipe, lineage: Lineage, read_back: ReadBack | None) -> Checkpoint:
    place = unpacked(locate(recipe.source, lineage.source, source_networks(recipe)))
    if recipe.source.ema and recipe.unet:
        raise SourceError("`ema` chooses among the source's UNets, and `unet` replaces them. Remove one.")
    if place.is_file():
        return _from_single_file(recipe, lineage, place)
    if recipe.source.ema:
        raise SourceError(f"{place} is a folder, which has no separate EMA weights. Remove `ema: true`.")
    if model_files.is_pipeline(place) and model_files.is_export(place):
        assert read_back is not None
        return _from_export(recipe, lineage, place, read_back)
    if recipe.source.config:
        raise SourceError(f"{place} is a folder with configs of its own. `config` is for single files.")
    if model_files.is_pipeline(place):
        return _from_pipeline(recipe, lineage, place)
    _refuse_pipeline_fields(recipe, place)
    return _lone_vae(recipe, place, diffusers_folder.read_vae(place))


def _lone_vae(recipe: Recipe, place: Place, vae: Network) -> Checkpoint:
    geometry = Geometry(settings_of(vae.class_name, vae.config).pixels_per_latent)
    return Checkpoint({VAE.name: vae}, None, _upstream_licences(recipe, place), None, geometry)


def _refuse_pipeline_fields(recipe: Recipe, place: Place) -> None:
    fields = dict(recipe) | dict(recipe.source) | {"sampling": recipe.sampling.given()}
    if given := [name for name in _NEED_A_PIPELINE if fields[name]]:
        raise SourceError(f"{place} is a lone VAE, to which `{given[0]}` does not apply. Remove the field.")
    _require_components(recipe, place, ["vae"])


def _require_components(recipe: Recipe, place: Place, networks: list[str]) -> None:
    available = [component for component, network in NETWORK_OF.items() if network in networks]
    if missing := [
        component for component in recipe.components or () if component not in (*available, CONTROLNETS.name)
    ]:
        raise SourceError(
            f"{place} has no {missing[0]}. For `components`, choose from: {', '.join(available)}."
        )


def _upstream_licences(recipe: Recipe, place: Place) -> dict[str, bytes]:
    """A licence that merely lies beside a local file may be another model's."""
    root = Place(place.store) if recipe.source.repo else None
    return (licences(root) if root else {}) | ({} if place.is_file() else licences(place))


def _of_folder(recipe: Recipe, folder: Place, blueprint: Blueprint) -> Draft:
    blueprint.files |= _upstream_licences(recipe, folder)
    _require_components(recipe, folder, list(blueprint.configs))
    official = (family.name for family in FAMILIES.values() if family.repo == recipe.source.repo)
    blueprint.named_family = recipe.source.family or next(official, None)
    refuse_unfit_fields(recipe, blueprint)
    draft = Draft(folder, blueprint, {}, describe_name(folder).over(describe_scheduler(blueprint.scheduler)))
    relatives.heed_name(folder, draft, has_own_configs=True)
    return draft


def _from_export(recipe: Recipe, lineage: Lineage, folder: Place, read_back: ReadBack) -> Checkpoint:
    """A checkpoint like any other if the weights can be read back, and else one to repack."""
    source, config_folder = recipe.source, locate_config(recipe, lineage)
    draft = _of_folder(recipe, folder, onnx_pipeline.read_blueprint(folder, source.family, config_folder))
    draft.checked_family()  # Before any weights are downloaded.
    graphs = onnx_pipeline.find_graphs(recipe, folder, draft.blueprint)
    draft.networks = onnx_pipeline.weightless_networks(draft.blueprint, graphs)
    try:
        recognised = read_back(draft, graphs)
    except onnx_pipeline.UnrecognisedExport as error:
        obstacle = str(error)
    else:
        return replace(with_changes(recipe, lineage, recognised), is_export=True)
    if given := [name for name in (*_NEED_WEIGHTS, "samples") if getattr(recipe, name)]:
        raise SourceError(
            f"{folder} is an ONNX pipeline, and `{given[0]}` needs its weights. "
            f"{onnx_pipeline.advice_on(obstacle)}"
        )
    draft.blueprint.notes.append(
        f"Its source is an ONNX export, whose graphs are repacked and gain no fusions, because {obstacle}."
    )
    return onnx_pipeline.OnnxCheckpoint(
        **checkpoint_fields(recipe, draft), is_export=True, graphs=graphs, obstacle=obstacle
    )


def _from_pipeline(recipe: Recipe, lineage: Lineage, folder: Place) -> Checkpoint:
    blueprint = read_blueprint(folder, safety_checker="safety_checker" in source_networks(recipe))
    draft = _of_folder(recipe, folder, blueprint)
    draft.checked_family()  # Before any weights are downloaded.
    draft.networks = {
        name: diffusers_folder.read_network(
            folder / name, blueprint.class_of(name), config, notes=blueprint.notes
        )
        for name, config in blueprint.configs.items()
        if name in source_networks(recipe)
    }
    return with_changes(recipe, lineage, draft)


def _from_single_file(recipe: Recipe, lineage: Lineage, place: Place) -> Checkpoint:
    source, file, config_folder = recipe.source, SingleFile(place), locate_config(recipe, lineage)
    if not file.denoiser:
        _refuse_pipeline_fields(recipe, place)
        vae = file.vae_network(detection.lone_vae_config(file, source, config_folder))
        return _lone_vae(recipe, place, vae)
    blueprint, folder = detection.blueprint_for(file, source, config_folder)
    blueprint.files |= _upstream_licences(recipe, place)
    _require_components(recipe, place, list(blueprint.configs))
    refuse_unfit_fields(recipe, blueprint)
    blueprint.notes += file.notes
    draft, wanted = Draft(config_folder or place, blueprint, {}, Description()), source_networks(recipe)
    if beside := model_files.web_ui_vae(place) if VAE.name in wanted else None:
        wanted.remove(VAE.name)
    if file.transformer:
        draft.checked_family()  # Before any weights are downloaded.
        relatives.heed_name(place, draft, has_own_configs=bool(config_folder))
        draft.networks = _with_lent_networks(file, blueprint, wanted, folder, recipe)
    else:
        draft.said = _said_of_unet(file, blueprint, recipe)
        draft.networks = file.networks(blueprint, wanted, ema=source.ema)
    if beside:
        draft.networks[VAE.name] = vae_swap.swapped_vae(beside, blueprint)
        blueprint.notes.append(f"Its VAE is {beside.path.name}, which lies beside it, as in web UIs.")
    if unused := file.unused():
        blueprint.notes.append(
            f"{len(unused)} of the file's tensors belong to no network of the pipeline and are left out, "
            f"such as {unused[0][:100]}."
        )
    return with_changes(recipe, lineage, draft)


def _said_of_unet(file: SingleFile, blueprint: Blueprint, recipe: Recipe) -> Description:
    source, said = recipe.source, describe_file(file)
    if source.config:
        # A folder made for this model knows its size better than metadata does.
        said = replace(said, size=None)
    configured = describe_scheduler(blueprint.scheduler).prediction
    is_firm = said.prediction and said.prediction.firm
    if (source.config or source.family) and configured and configured.firm and not is_firm:
        # The recipe chose this config, so it counts before metadata.
        said = replace(said, prediction=replace(configured, firm=False))
    return said


def _with_lent_networks(
    file: SingleFile, blueprint: Blueprint, wanted: Collection[str], lender: Place, recipe: Recipe
) -> dict[str, Network]:
    """The networks of a transformer's file. The folder that has its configs lends those that it lacks."""
    held = {name: _held_network(file, name, blueprint) for name in blueprint.configs if name in wanted}
    lent = [name for name, network in held.items() if network is None]
    if lacking := [name for name in lent if not model_files.weight_files(lender / name)]:
        raise SourceError(
            f"Neither {file.place} nor {lender} has weights for {lacking[0]}. Name its file or folder in the "
            f"recipe, as in `{lacking[0]}: {{path: FILE}}`."
        )
    if lent:
        origin = "the folder that has its configs" if recipe.source.config else str(lender)
        blueprint.notes.append(f"These are not in its file, and come from {origin}: {', '.join(lent)}.")
    return {
        name: network
        or diffusers_folder.read_network(
            lender / name, blueprint.class_of(name), blueprint.configs[name], notes=blueprint.notes
        )
        for name, network in held.items()
    }


def _held_network(file: SingleFile, name: str, blueprint: Blueprint) -> Network | None:
    if name == TRANSFORMER.name:
        return file.transformer_network(blueprint.class_of(name), blueprint.configs[name])
    if name == VAE.name:
        return file.vae_network(blueprint.configs[name]) if file.vae else None
    return text_encoder_file.text_encoder_in(file.tensors, file.place.fingerprint(), name, blueprint)
