"""What a recipe's source holds and must download, told from file names and sizes. Nothing is downloaded."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from publisher.artifact.manifest import Lineage
from publisher.errors import SourceError, require_extra
from publisher.families.components import NETWORK_OF, control_component, with_role
from publisher.families.family import Architecture, Family
from publisher.families.known import ARCHITECTURES, FAMILIES, recognise
from publisher.families.slots import CONTROLNETS, SAFETY_CHECKER, TRANSFORMER, VAE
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
# How far a count may be from a known one, relative to that.
_NEAR = 0.05
# A smaller file holds a VAE alone.
_SMALLEST_PIPELINE = 5e8
# A larger one holds a transformer.
_LARGEST_UNET_PIPELINE = 15e9
# Between the 4-bit and the 8-bit files that are usual.
_GGUF_BYTES_PER_PARAMETER = 0.75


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
    swapped = {
        name: model_files.files_used(locate(one, lineage.swaps[name], [name]), [name])
        for name, one in recipe.swaps.items()
    }
    files += [file for used in swapped.values() for file in used]
    origins = [each.origin for each in lineage.loras] + [each.origin for each in lineage.embeddings]
    for location, origin in zip((*recipe.loras, *recipe.embeddings), origins, strict=True):
        files += [] if location.path else model_files.files_used(locate(location, origin), [])
    controls = {}
    for name, location in recipe.controlnets.items():
        used = model_files.files_used(
            locate(location, lineage.controlnets[name], [CONTROLNETS.name]), [CONTROLNETS.name]
        )
        controls[control_component(name)] = _parameters_in(used, CONTROLNETS.name)
        files += used
    if place.is_file() and place.is_at_hand():
        place = unpacked(place)
    licensed = [place, *([Place(place.store)] if recipe.source.repo else [])]
    if not place.is_file():
        by_network = _of_folder(place)
    else:
        by_network, family = _of_header(place) if place.is_at_hand() else _of_unseen(place, lineage.family)
        lender = _configs_folder(recipe, lineage.family or (family.name if family else None))
        licensed += [lender] if lender else []
        if family:
            lent = family.architecture.networks.keys() - by_network.keys()
            weights = {name: model_files.weight_files(lender / name) for name in lent} if lender else {}
            files += [file for name in weights.keys() & networks for file in weights[name]]
            counted = {name: _parameters_in(each, name) for name, each in weights.items() if each}
            by_network = _by_million(family.architecture.networks) | counted | by_network
        by_network = (_by_million(_VAE) if recipe.vae else {}) | by_network
    for name, used in swapped.items():
        # A folder need not have the weights that the recipe replaces.
        by_network[name] = by_network.get(name) or _parameters_in(used, name)
    parameters = _of_export(place) if _is_export(place) else _by_component(_built_part(by_network))
    download = sum(file.size() for file in set(files) if file.is_file() and not file.is_at_hand())
    licences = {file.path.name for folder in licensed for file in model_files.licence_files(folder)}
    is_unseen = place.is_file() and not place.is_at_hand()
    may_be_archive = is_unseen and place.path.suffix.lower() not in model_files.WEIGHT_SUFFIXES
    return SourceEstimate(parameters | controls, download, tuple(sorted(licences)), may_be_archive)


def _configs_folder(recipe: Recipe, family: str | None) -> Place | None:
    """Where a single file's configs come from, if that is known and can be listed."""
    if recipe.source.config:
        return local_place(recipe.source.config)
    with suppress(SourceError):
        return family_place(family) if family else None
    return None


def _built_part(by_network: dict[str, float]) -> dict[str, float]:
    """Without the layers that are never read, where the sizes show the architecture."""
    for architecture in _USUAL:
        usual, names = _by_million(architecture.networks), (TRANSFORMER.name, *architecture.unread)
        if architecture.unread and all(
            math.isclose(by_network.get(name, 0), usual[name], rel_tol=_NEAR) for name in names
        ):
            unread = _by_million(architecture.unread)
            return {name: count - unread.get(name, 0) for name, count in by_network.items()}
    return by_network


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
    size = sum(file.size() for file in files)
    known = [each[network] * _MILLION * share for each in _KNOWN if network in each]
    # Z-Image's transformer in fp32 is nearly as large as FLUX.1's in half precision.
    as_half, as_full = (
        min((abs(size / width / count - 1) for count in known), default=1) for width in (2, 4)
    )
    is_half = any("16." in file.path.name for file in files) or as_half < min(_NEAR, as_full)
    return size / (2 if is_half else 4)


def _is_export(place: Place) -> bool:
    return model_files.is_pipeline(place) and model_files.is_export(place)


def _of_folder(folder: Place) -> dict[str, float]:
    if not model_files.is_pipeline(folder):
        return {"vae": _parameters_in(model_files.weight_files(folder), "vae")}
    return {
        name: _parameters_in(model_files.weight_files(folder / name), name) for name in model_files.NETWORKS
    }


def _of_export(folder: Place) -> dict[str, float]:
    return {
        name: _parameters_in(model_files.files_below(folder / name), network, _SHARE.get(name, 1))
        for name, network in NETWORK_OF.items()
        if model_files.graph_file(folder / name)
    }


def _of_header(place: Place) -> tuple[dict[str, float], Family | None]:
    """The parameters of each network in the file, and its family if it holds a transformer."""
    require_extra("build", "numpy", "ml_dtypes")
    from publisher.networks.tensor_views import under
    from publisher.sources.formats.single_file import SingleFile

    file = SingleFile(place)
    family = recognise(file.transformer_config) if file.transformer_config else None
    if family:
        roots = sorted(
            {name.split(".")[0] for name in under(file.tensors, "text_encoders.")}, key=_comfy_order
        )
        encoders = [under(file.tensors, f"text_encoders.{root}.") for root in roots]
        names = with_role(family.architecture.networks, "text_encoder")
    else:
        first, second = (under(file.tensors, f"conditioner.embedders.{position}.") for position in (0, 1))
        encoders = [each for each in (under(file.tensors, "cond_stage_model.") or first, second) if each]
        # The refiner has only the second text encoder.
        names = ["text_encoder", "text_encoder_2"][int(file.is_xl and len(encoders) == 1) :]
    tensors = {"unet": file.unet, "transformer": file.transformer, "vae": file.vae}
    tensors |= dict(zip(names, encoders, strict=False))
    counts = {name: sum(math.prod(each.shape) for each in tensors[name].values()) for name in tensors}
    return {name: count for name, count in counts.items() if count}, family


def _comfy_order(root: str) -> tuple[bool, str]:
    """Puts ComfyUI's names for text encoders in the order of their slots: clip_l, clip_g, t5xxl."""
    return root != "clip_l", root


def _of_unseen(file: Place, family: str | None) -> tuple[dict[str, float], Family | None]:
    """As `_of_header`, from the named family, or else the file's name, or else the usual sizes of files.

    A transformer is taken to be alone in its file.
    """
    size, is_gguf = file.size(), file.path.suffix.lower() == ".gguf"
    if 0 < size < _SMALLEST_PIPELINE:
        return _by_million(_VAE), None

    def distance(architecture: Architecture) -> float:
        counts = architecture.networks
        whole = counts.get(TRANSFORMER.name, sum(counts.values())) * _MILLION
        widths = (_GGUF_BYTES_PER_PARAMETER,) if is_gguf else (2, 4)
        return min(
            abs(usual - size) for usual in (*(width * whole for width in widths), *architecture.file_sizes)
        )

    names = " ".join([file.store.name, *model_files.own_names(file)]).lower()
    named = [each for each in _USUAL if each.name_pattern and re.search(each.name_pattern, names)]
    is_transformer = is_gguf or size > _LARGEST_UNET_PIPELINE
    likely = named[-1:] or [each for each in _USUAL if each.pipelines.matches_flow == is_transformer]
    architecture = FAMILIES[family].architecture if family else min(likely, key=distance)
    if not architecture.pipelines.matches_flow:
        return _by_million(architecture.networks), None
    own = FAMILIES[family] if family else recognise(architecture.marks)
    return _by_million({TRANSFORMER.name: architecture.networks[TRANSFORMER.name]}), own
