"""Fixing every input of a recipe to one content, and finding that content again."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from publisher.artifact.manifest import AppliedEmbedding, AppliedLora, Lineage, Origin, SamplingRecord
from publisher.cache import key_of
from publisher.errors import SourceError
from publisher.families.known import FAMILIES, FAMILY_BY_SHA256
from publisher.families.slots import CONTROLNETS, TRANSFORMER
from publisher.recipe.spec import Location, Recipe
from publisher.sources.locations import model_files
from publisher.sources.locations.links import public_url
from publisher.sources.locations.places import Place, local_place, reporting_file_errors

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def pin(recipe: Recipe) -> Lineage:
    """Downloads nothing, and asks the Hub only about revisions that are not commits."""
    source = recipe.source
    with reporting_file_errors():
        origin = pin_location(source, source_networks(recipe))
        family = source.family or FAMILY_BY_SHA256.get(origin.sha256 or "")
        swaps: dict[str, Any] = {name: pin_location(each, [name]) for name, each in recipe.swaps.items()}
        return Lineage(
            source=origin,
            family=family,
            config=_pin_config(source.config, source_networks(recipe)) if source.config else None,
            ema=source.ema,
            prediction_type=source.prediction_type,
            zero_terminal_snr=source.zero_terminal_snr,
            **swaps,
            controlnets={
                name: pin_location(each, [CONTROLNETS.name]) for name, each in recipe.controlnets.items()
            },
            loras=tuple(AppliedLora(origin=pin_location(lora), scale=lora.scale) for lora in recipe.loras),
            embeddings=tuple(
                AppliedEmbedding(origin=pin_location(embedding), token=embedding.token)
                for embedding in recipe.embeddings
            ),
            clip_skip=recipe.clip_skip,
            scheduler=recipe.scheduler,
            sampling=SamplingRecord.of(recipe.sampling),
            components=recipe.components,
            safety_checker=recipe.safety_checker,
        )


def source_networks(recipe: Recipe) -> set[str]:
    """The networks whose weights come from `source`."""
    return model_files.networks_wanted(recipe) - recipe.swaps.keys()


def local_files(recipe: Recipe) -> list[Path]:
    """The files of this machine that a build may read, with links followed."""
    locations = (
        recipe.source,
        *recipe.swaps.values(),
        *recipe.controlnets.values(),
        *recipe.loras,
        *recipe.embeddings,
    )
    files = [recipe.card.template, recipe.card.overview_template, *(each.image for each in recipe.samples)]
    files += [recipe.license_file.path] if recipe.license_file else []
    with reporting_file_errors():
        places = [model_files.find_model(local_place(each.path)) for each in locations if each and each.path]
        used = [file for place in places for file in model_files.files_used(place, model_files.NETWORKS)]
        if recipe.source.config:
            used += _config_files(local_place(recipe.source.config), source_networks(recipe))
        files += [file.fetch() for file in used if file.is_file()]
    return [file.resolve() for file in files if file]


def _config_files(place: Place, networks: Collection[str]) -> list[Place]:
    """A transformer's pipeline also lends the weights of those `networks` that a single file lacks."""
    if not model_files.is_pipeline(place):
        return [place / model_files.CONFIG]
    lends = (place / TRANSFORMER.name / model_files.CONFIG).is_file()
    return model_files.files_used(place, {*networks} - {*model_files.DENOISERS} if lends else ())


def _pin_config(folder: Path, networks: Collection[str]) -> Origin:
    place = local_place(folder)
    if not model_files.is_pipeline(place) and not (place / model_files.CONFIG).is_file():
        raise SourceError(f"`config` must be a diffusers folder, and {folder} has no {model_files.INDEX}.")
    return Origin(
        kind="path", name=folder.name, fingerprint=_fingerprint(place, _config_files(place, networks))
    )


def _fingerprint(place: Place, files: list[Place]) -> str:
    root = place.path.parent if place.is_file() else place.path
    # A name can say how a model is sampled.
    names = [str(file.path.relative_to(root)) for file in files] + model_files.own_names(place)
    with ThreadPoolExecutor(4) as pool:
        hashes = list(pool.map(Place.fingerprint, files))
    return key_of(names, hashes)


def pin_location(location: Location, networks: Collection[str] = ()) -> Origin:
    if location.repo:
        commit = location.revision
        if not commit or not _COMMIT.fullmatch(commit):
            # The Hub client takes as long to import as all the rest of `plan` takes to run.
            from publisher.sources.locations.hub_commit import commit_of

            commit = commit_of(location.repo, commit)
        return Origin(
            kind="repo",
            name=location.repo,
            revision=commit,
            file=location.file,
            sha256=location.sha256,
            fingerprint=key_of(location.repo, commit, location.file),
        )
    if location.url:
        if not location.sha256:
            raise SourceError(f"{public_url(location.url)} needs `sha256`.")
        name = public_url(location.url)
        return Origin(kind="url", name=name, sha256=location.sha256, fingerprint=location.sha256)
    assert location.path
    place = model_files.find_model(local_place(location.path))
    _verify(place, location)
    return Origin(
        kind="path",
        name=location.path.name,
        sha256=place.sha256() if place.is_file() else None,
        fingerprint=_fingerprint(place, model_files.files_used(place, networks)),
    )


def _verify(place: Place, location: Location) -> None:
    if not location.sha256:
        return
    if not place.is_file():
        raise SourceError(f"`sha256` is the hash of one file, and {place} is a folder. Remove it.")
    if (found := place.sha256()) != location.sha256:
        raise SourceError(
            f"{place} has SHA-256 {found}, not the recipe's {location.sha256}. "
            "It is another file, or a damaged or incomplete copy."
        )


def locate(location: Location, origin: Origin, networks: Collection[str] = ()) -> Place:
    """The settled place of a location, which must still hold what was pinned."""
    if location.path:
        if pin_location(location, networks) != origin:
            raise SourceError(f"{location.path} has changed since this command began. Run it again.")
        return model_files.find_model(local_place(location.path))
    if location.url:
        from publisher.sources.locations.link_download import Link

        link = Link(location.url, origin.fingerprint)
        return Place(link) / link.file_name
    assert origin.revision
    place = model_files.find_model(hub_place(origin.name, origin.revision) / (location.file or ""))
    _verify(place, location)
    return place


def locate_config(recipe: Recipe, lineage: Lineage) -> Place | None:
    """The recipe's `config` folder, if it names one."""
    if (folder := recipe.source.config) is None:
        return None
    if _pin_config(folder, source_networks(recipe)) != lineage.config:
        raise SourceError(f"{folder} has changed since this command began. Run it again.")
    return local_place(folder)


def hub_place(repo: str, commit: str) -> Place:
    from publisher.sources.locations.hub_commit import HubCommit

    return Place(HubCommit(repo, commit))


def family_place(family: str) -> Place:
    """The repository with a family's configs and tokenizer."""
    try:
        return hub_place(FAMILIES[family].repo, FAMILIES[family].revision)
    except SourceError as error:
        raise SourceError(
            f"{error} It has this model's configs and tokenizer. To do without it, name a diffusers folder "
            "that has them in `config`."
        ) from None
