"""What a recipe's source holds and must download, told from file names and sizes. Nothing is downloaded."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from publisher.artifact.manifest import Lineage
from publisher.errors import SourceError, require_extra
from publisher.families.components import NETWORK_OF, control_component
from publisher.families.family import Architecture
from publisher.families.known import ARCHITECTURES, FAMILIES
from publisher.families.slots import CONTROLNETS, SAFETY_CHECKER, VAE
from publisher.recipe.spec import Recipe
from publisher.sources.locations import model_files
from publisher.sources.locations.archives import unpacked
from publisher.sources.locations.pinning import family_place, locate, source_networks
from publisher.sources.locations.places import Place, local_place, reporting_file_errors

_MILLION = 10**6
_USUAL = list(ARCHITECTURES.values())
_VAE = {VAE.name: _USUAL[0].networks[VAE.name]}
# Millions of parameters in each network.
_KNOWN = (
    *(architecture.networks for architecture in _USUAL),
    {SAFETY_CHECKER.name: 304.0},
    *({CONTROLNETS.name: millions} for millions in (361.3, 1251.0)),
)
_SHARE = {VAE.components["encoder"]: 0.41, VAE.components["decoder"]: 0.59}
# A smaller file holds a VAE alone.
_SMALLEST_PIPELINE = 5e8


@dataclass(frozen=True)
class SourceEstimate:
    """`parameters` counts those of each component that the source has, built or not.

    `download` is in bytes, without what this machine has already. `licences` are the files that go along.
    A file that `may_be_archive` has yet to be downloaded, and could hold any pipeline.
    """

    parameters: dict[str, float]
    download: int
    licences: tuple[str, ...]
    may_be_archive: bool = False


def estimate(recipe: Recipe, lineage: Lineage) -> SourceEstimate:
    with reporting_file_errors():
        return _estimate(recipe, lineage)


def _estimate(recipe: Recipe, lineage: Lineage) -> SourceEstimate:
    networks = source_networks(recipe)
    place = locate(recipe.source, lineage.source, networks)
    files = model_files.files_used(place, networks)
    others = [
        (recipe.unet, lineage.unet, ["unet"]),
        (recipe.vae, lineage.vae, ["vae"]),
        *((one, pinned.origin, []) for one, pinned in zip(recipe.loras, lineage.loras, strict=True)),
        *(
            (one, pinned.origin, [])
            for one, pinned in zip(recipe.embeddings, lineage.embeddings, strict=True)
        ),
    ]
    for location, origin, wanted in others:
        if location and origin and not location.path:
            files += model_files.files_used(locate(location, origin, wanted), wanted)
    controls = {}
    for name, location in recipe.controlnets.items():
        used = model_files.files_used(
            locate(location, lineage.controlnets[name], [CONTROLNETS.name]), [CONTROLNETS.name]
        )
        controls[control_component(name)] = _parameters_in(used, CONTROLNETS.name)
        files += used
    download = sum(file.size() for file in set(files) if file.is_file() and not file.is_at_hand())

    if place.is_file() and place.is_at_hand():
        place = unpacked(place)
    licensed = [place, *([Place(place.store)] if recipe.source.repo else [])]
    if not place.is_file():
        parameters = _of_folder(place)
    else:
        by_network = _of_header(place) if place.is_at_hand() else _of_file_size(place.size(), lineage.family)
        parameters = _by_component((_by_million(_VAE) if recipe.vae else {}) | by_network)
        if recipe.source.config:
            licensed.append(local_place(recipe.source.config))
        elif lineage.family:
            with suppress(SourceError):
                licensed.append(family_place(lineage.family))
    licences = {file.path.name for folder in licensed for file in model_files.licence_files(folder)}
    is_unseen = place.is_file() and not place.is_at_hand()
    may_be_archive = is_unseen and place.path.suffix.lower() not in model_files.WEIGHT_SUFFIXES
    return SourceEstimate(parameters | controls, download, tuple(sorted(licences)), may_be_archive)


def _by_million(millions: Mapping[str, float]) -> dict[str, float]:
    return {network: count * _MILLION for network, count in millions.items()}


def _by_component(by_network: dict[str, float]) -> dict[str, float]:
    return {
        component: by_network[network] * _SHARE.get(component, 1)
        for component, network in NETWORK_OF.items()
        if by_network.get(network)
    }


def _parameters_in(files: list[Place], network: str, share: float = 1) -> float:
    """Half precision shows in a file's name, or in a size that fits a known network."""
    halves = sum(file.size() for file in files) / 2
    known = (each[network] * _MILLION * share for each in _KNOWN if network in each)
    is_half = any("16." in file.path.name for file in files) or any(
        math.isclose(halves, count, rel_tol=0.05) for count in known
    )
    return halves if is_half else halves / 2


def _of_folder(folder: Place) -> dict[str, float]:
    if not model_files.is_pipeline(folder):
        return _by_component({"vae": _parameters_in(model_files.weight_files(folder), "vae")})
    if not model_files.is_export(folder):
        files = {name: model_files.weight_files(folder / name) for name in model_files.NETWORKS}
        return _by_component({name: _parameters_in(files[name], name) for name in files})
    return {
        name: _parameters_in(model_files.files_below(folder / name), network, _SHARE.get(name, 1))
        for name, network in NETWORK_OF.items()
        if model_files.graph_file(folder / name)
    }


def _of_header(place: Place) -> dict[str, float]:
    require_extra("build", "numpy", "ml_dtypes")
    from publisher.networks.tensor_views import under
    from publisher.sources.formats.single_file import SingleFile

    file = SingleFile(place)
    first, second = (under(file.tensors, f"conditioner.embedders.{position}.") for position in (0, 1))
    encoders = [each for each in (under(file.tensors, "cond_stage_model.") or first, second) if each]
    # The refiner has only the second text encoder.
    names = ["text_encoder", "text_encoder_2"][int(file.is_xl and len(encoders) == 1) :]
    tensors = {"unet": file.unet, "vae": file.vae, **dict(zip(names, encoders, strict=False))}
    counts = {name: sum(math.prod(each.shape) for each in tensors[name].values()) for name in tensors}
    return {name: count for name, count in counts.items() if count}


def _of_file_size(size: int, family: str | None) -> dict[str, float]:
    """The named family, or else the one whose usual files are nearest in size."""
    if 0 < size < _SMALLEST_PIPELINE:
        return _by_million(_VAE)

    def distance(architecture: Architecture) -> float:
        whole = sum(architecture.networks.values()) * _MILLION
        return min(abs(usual - size) for usual in (2 * whole, 4 * whole, *architecture.file_sizes))

    return _by_million((FAMILIES[family].architecture if family else min(_USUAL, key=distance)).networks)
