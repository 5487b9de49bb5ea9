"""From a reference to a verified folder."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from publisher import events
from publisher.artifact.documents import LEDGER, decode
from publisher.artifact.ledger import Ledger
from publisher.artifact.signing import RequiredSigner
from publisher.artifact.summary import Summary
from publisher.artifact.verification import refuse
from publisher.cache import cache_root, key_of
from publisher.cache_leases import hold
from publisher.errors import PublisherError, RecipeError, VerificationError
from publisher.puller import choice, copies
from publisher.puller.component_selection import components_named
from publisher.puller.delivery import ReleaseFiles, deliver
from publisher.recipe import vocabulary
from publisher.registry.interface import LostFileError
from publisher.registry.reference import Destination, Reference, release_tag
from publisher.registry.repository import Repository, locate, require_name
from publisher.registry.serving import count_download
from publisher.registry.transfer import compare_tree, stream_of


@dataclass(frozen=True)
class Pulled:
    """`reference` pins the release. `fetched` counts the bytes that the folder lacked, equal files once."""

    path: Path
    reference: str
    variant: str
    release: int
    digest: str
    components: tuple[str, ...]
    fetched: int
    offline: bool


def pull(
    ref: str,
    *,
    source: Destination | None = None,
    output: str | os.PathLike[str] | None = None,
    components: str | Sequence[str] = (),
    auto: bool = False,
    target: str | None = None,
    runnable: bool = False,
    offline: bool = False,
    signer: RequiredSigner | None = None,
) -> Path:
    """A folder of verified, real files: `output`, or one in the cache. `source` is a folder or hf://NAMESPACE.

    `auto` picks the variant for this machine, and `target` that for another one, such as "directml".
    `runnable` refuses, before the download, one that cannot run here. `offline` takes an earlier pull's copy
    and asks no registry.
    """
    request = PullSettings(ref, source, output, components, auto, target, runnable, offline, signer)
    return pull_with(request).path


@dataclass(frozen=True)
class PullSettings:
    """The arguments of `pull`."""

    ref: str
    source: Destination | None
    output: str | os.PathLike[str] | None
    components: str | Sequence[str]
    auto: bool
    target: str | None
    runnable: bool
    offline: bool
    signer: RequiredSigner | None

    @property
    def chooses(self) -> bool:
        return self.auto or self.target is not None


def pull_with(request: PullSettings, dry_run: bool = False) -> Pulled:
    if request.auto and request.target is not None:
        raise RecipeError("--auto picks for this machine and --target for another. Give one of them.")
    request = replace(request, target=vocabulary.chosen("target", vocabulary.target_name, request.target))
    repository, reference = locate(request.ref, request.source)
    if request.chooses and (reference.tag or reference.digest):
        option = "--auto" if request.auto else "--target"
        raise RecipeError(f"{option} picks the variant, so name the model alone: {repository}.")
    offline = request.offline or repository.registry.offline
    try:
        return _fulfil(repository, reference, request, offline, dry_run)
    except (LostFileError, VerificationError, FileNotFoundError):
        # Cleaning may have taken the release away meanwhile. A second look then says so.
        if offline or repository.refs == repository.refresh():
            raise
    return _fulfil(repository, reference, request, offline, dry_run)


def _fulfil(
    repository: Repository, reference: Reference, request: PullSettings, offline: bool, dry_run: bool
) -> Pulled:
    release, home = (_from_copy if offline else _from_registry)(repository, reference, request)
    manifest = release.manifest
    components = components_named(manifest, request.components)
    if request.signer:
        require_name(manifest, repository.model, release.tag)
        request.signer.check(release.documents, release.name, offline=offline)
    if request.runnable and (why := choice.obstacle_to(manifest)):
        raise PublisherError(f"{release.name} cannot run on this machine. {why}")

    def before_download() -> None:
        if not request.target and (why := choice.obstacle_to(manifest)):
            events.notice(f"{release.name} cannot run on this machine, and is pulled all the same. {why}")

    folder = (home if request.output is None else Path(request.output).expanduser()).resolve()
    if request.output is None:
        hold(home)
    components, fetched = deliver(release, folder, components, before_download, dry_run)
    if request.output is None and not dry_run:
        with suppress(OSError):
            os.utime(folder)  # `clean cache --unused` goes by this.
    if fetched and not (dry_run or offline):
        count_download(repository)
    ledger = decode(Ledger, release.documents[LEDGER], LEDGER)
    if not (dry_run or offline):
        copies.remember(repository, reference, release.tag, ledger.release, folder)
    pinned = f"{repository}:{release.tag}@{manifest.digest}"
    return Pulled(folder, pinned, release.tag, ledger.current, manifest.digest, components, fetched, offline)


def _choose(repository: Repository, summaries: dict[str, Summary], target: str | None) -> str:
    tag, why = (
        choice.best_for(target, summaries, repository) if target else choice.best(summaries, repository)
    )
    events.notice(f"Chose {tag}: {why}")
    return tag


def _from_registry(
    repository: Repository, reference: Reference, request: PullSettings
) -> tuple[ReleaseFiles, Path]:
    if request.chooses:
        snapshot = repository.variant(_choose(repository, repository.require_offered(), request.target))
    else:
        snapshot = repository.resolve(reference)
    refuse(snapshot, compare_tree(snapshot))
    # A moving tag keeps one folder, which each pull brings up to date; a pinned release has its own.
    pinned = reference.number is not None or reference.digest is not None
    name = release_tag(snapshot.tag, snapshot.ledger.current) if pinned else snapshot.tag
    unique = key_of(repository.registry.location, repository.model, name)[:8]
    home = cache_root() / copies.ARTIFACTS / f"{repository.model}-{name}-{unique}"
    return ReleaseFiles(
        str(snapshot), snapshot.tag, snapshot.manifest, snapshot.documents(), stream_of(snapshot)
    ), home


def _from_copy(
    repository: Repository, reference: Reference, request: PullSettings
) -> tuple[ReleaseFiles, Path]:
    found = copies.of(repository, None if request.chooses else reference, request.components)
    if not found:
        raise PublisherError(f"This machine has no copy of {request.ref}. Pull it once without --offline.")
    copy = found[0]
    if request.chooses:
        newest = {one.tag: one for one in reversed(found)}
        summaries = {tag: Summary.of(one.manifest) for tag, one in newest.items()}
        copy = newest[_choose(repository, summaries, request.target)]
    name = f"{repository}:{release_tag(copy.tag, copy.release)}"
    events.notice(
        f"Offline: using {name} as pulled on {copy.pulled:%Y-%m-%d}. The registry may have moved on."
    )
    return ReleaseFiles.of_folder(name, copy.tag, copy.folder), copy.folder
