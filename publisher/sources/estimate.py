"""What a recipe's source holds and must download, told from file names and sizes. Nothing is downloaded."""

import math
from contextlib import suppress
from dataclasses import dataclass

from publisher.artifact.manifest import Lineage
from publisher.errors import SourceError, require_extra
from publisher.families.components import NETWORK_OF
from publisher.recipe.spec import Recipe
from publisher.sources.locations import model_files
from publisher.sources.locations.archives import unpacked
from publisher.sources.locations.pinning import family_place, locate, source_networks
from publisher.sources.locations.places import Place, local_place, reporting_file_errors

_MILLION = 10**6
_VAE = {"vae": 83.7}
_SD1 = {"unet": 859.5, "text_encoder": 123.1, **_VAE}
_SD2 = {"unet": 865.9, "text_encoder": 340.4, **_VAE}
_XL = {"unet": 2567.5, "text_encoder": 123.1, "text_encoder_2": 694.7, **_VAE}
_REFINER = {"unet": 2259.5, "text_encoder_2": 694.7, **_VAE}
# Millions of parameters in each network, by how a family's name starts.
_PARAMETERS = {"sd1": _SD1, "sd2": _SD2, "sdxl-base": _XL, "sdxl-refiner": _REFINER}
_KNOWN = (*_PARAMETERS.values(), {"safety_checker": 304.0})
_SHARE = {"vae_encoder": 0.41, "vae_decoder": 0.59}
# SD1's single files in fp16, in fp32, and with EMA weights too.
_SD1_FILE_SIZES = (2.13e9, 3.85e9, 4.27e9, 7.7e9)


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
    return SourceEstimate(parameters, download, tuple(sorted(licences)), may_be_archive)


def _by_million(millions: dict[str, float]) -> dict[str, float]:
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
    from publisher.sources.formats.single_file import SingleFile
    from publisher.sources.formats.tensors import under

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
    if 0 < size < _SD1_FILE_SIZES[0] / 4:
        return _by_million(_VAE)
    named = [each for start, each in _PARAMETERS.items() if (family or "").startswith(start)]
    usual = [
        (sum(each.values()) * _MILLION * width, each) for each in _PARAMETERS.values() for width in (2, 4)
    ]
    usual += [(each, _SD1) for each in _SD1_FILE_SIZES]
    return _by_million(named[0] if named else min(usual, key=lambda pair: abs(pair[0] - size))[1])
