"""What a variant's branch can do: take a build, or take a new card."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import LEDGER
from publisher.artifact.equal_files import distinct_size
from publisher.artifact.ledger import Ledger, Release
from publisher.artifact.manifest import Manifest
from publisher.errors import RegistryError, VerificationError
from publisher.registry.branch import Move, move_branch, uploads_of
from publisher.registry.interface import Upload
from publisher.registry.reference import release_tag
from publisher.registry.repository import Repository, Snapshot
from publisher.registry.transfer import ATTRIBUTES

Effect = Literal["released", "same digest", "withdrawn"]

_KEYS_KEPT = 10


@dataclass(frozen=True)
class Offer:
    """An artifact for a branch. `contents` is asked only for the files that the branch lacks.

    `origin` is as in `Upload`.
    """

    manifest: Manifest
    documents: dict[str, bytes]
    contents: Callable[[Collection[str]], Mapping[str, Path | bytes]]
    signer: str | None
    inputs: dict[str, str]
    portable_card: str
    origin: str | None = None


def release(
    repository: Repository, offer: Offer, *, repair: bool = False, copy_of: int | None = None
) -> tuple[Effect, Release]:
    """Make a new release if the digest is new; otherwise record the build on the release that has it.

    `repair` trusts none of the branch's files. A copy keeps its number where it can, and ends a rollback.
    """
    manifest, tag = offer.manifest, offer.manifest.tag
    start = repository.head(tag)
    known = {one.number for one in start.ledger.releases} if start else set()

    def withdrawn(ledger: Ledger) -> Release | None:
        is_free = copy_of or ledger.retired or ledger.release.digest == manifest.digest
        held = () if is_free else ledger.withdrawn
        return next((one for one in held if one.digest == manifest.digest), None)

    def made(ledger: Ledger) -> Release | None:
        return next(
            (r for r in ledger.releases if r.digest == manifest.digest and r.number not in known), None
        )

    def decide(head: Snapshot | None) -> Move | None:
        if head and head.ledger.retired and not (start and start.ledger.retired):
            raise RegistryError(f"{repository}:{tag} was retired while it was being built.")
        if head and (held := withdrawn(head.ledger)):
            ledger = head.ledger.model_copy(update={"releases": _with_key(head.ledger, held, manifest)})
            return None if ledger == head.ledger else Move(f"Record a build of {tag}", ledger, {})
        if head and head.ledger.release.digest == manifest.digest and not head.ledger.retired:
            releases, number = _with_key(head.ledger, head.ledger.release, manifest), head.ledger.current
            message = f"Update the description of {release_tag(tag, number)}"
        elif head and made(head.ledger):
            return None  # Our commit landed unheard, and a later release has followed it.
        else:
            number = max(_next_number(repository, tag, head), copy_of or 0)
            releases = (*(head.ledger.releases if head else ()), _new_release(number, manifest))
            message = f"Release {release_tag(tag, number)}"
        ledger = Ledger(
            current=number,
            releases=releases,
            documents={name: entry_of(data) for name, data in offer.documents.items()},
            signer=offer.signer,
            inputs=offer.inputs,
            portable_card=offer.portable_card,
        )
        files = manifest.files | manifest.card_files
        lacking, stale = files_to_change(repository, head, manifest, offer.documents, repair)
        if head and ledger == head.ledger and not (lacking or stale):
            return None
        contents = offer.contents(lacking)
        uploads = {path: Upload(contents[path], files[path], offer.origin) for path in lacking}
        return Move(message, ledger, {**uploads, **uploads_of(offer.documents), **dict.fromkeys(stale)})

    ledger = move_branch(repository, tag, decide).ledger
    if new := made(ledger):
        return "released", new
    if held := withdrawn(ledger):
        return "withdrawn", held
    return "same digest", next(one for one in reversed(ledger.releases) if one.digest == manifest.digest)


def _new_release(number: int, manifest: Manifest) -> Release:
    return Release(
        number=number,
        digest=manifest.digest,
        size=distinct_size(manifest.files.values()),
        created=datetime.now(UTC).replace(microsecond=0),
        build_keys=(manifest.build_key,),
    )


def _with_key(ledger: Ledger, changed: Release, manifest: Manifest) -> tuple[Release, ...]:
    keys = tuple(dict.fromkeys((*changed.build_keys, manifest.build_key)))[-_KEYS_KEPT:]
    return tuple(
        one.model_copy(update={"build_keys": keys}) if one == changed else one for one in ledger.releases
    )


def _next_number(repository: Repository, tag: str, head: Snapshot | None) -> int:
    """Past every release, and past any tag of that form that someone else made."""
    pattern = re.compile(rf"{re.escape(tag)}\.r([0-9]{{1,8}})")
    names = (*repository.refs.tags, *repository.refs.branches)
    taken = [int(match[1]) for name in names if (match := pattern.fullmatch(name))]
    return max([0, *taken, *(one.number for one in (head.ledger.releases if head else ()))]) + 1


def files_to_change(
    repository: Repository, head: Snapshot | None, wanted: Manifest, documents: Collection[str], repair: bool
) -> tuple[list[str], list[str]]:
    """The manifest's files that the branch lacks, and the branch's files that must go."""
    registry, model = repository.registry, repository.model
    tree = registry.tree(model, head.commit if head else registry.first_commit(model))
    try:
        held = head.files if head and not repair else {}
    except VerificationError:
        held = {}
    files = wanted.files | wanted.card_files
    lacking = [path for path, one in files.items() if held.get(path) != one or tree.get(path) != one.size]
    return lacking, sorted(tree.keys() - files.keys() - {*documents, LEDGER, ATTRIBUTES})


def describe(
    repository: Repository, planned: Snapshot, documents: dict[str, bytes], portable_card: str
) -> None:
    """Replace the card, or the manifest's licence, unless another build has arrived since the plan."""

    def decide(head: Snapshot | None) -> Move | None:
        if head is None or head.ledger.documents != planned.ledger.documents:
            return None
        entries = head.ledger.documents | {name: entry_of(data) for name, data in documents.items()}
        ledger = head.ledger.model_copy(update={"documents": entries, "portable_card": portable_card})
        return Move(
            f"Update the card of {release_tag(head.tag, ledger.current)}", ledger, uploads_of(documents)
        )

    move_branch(repository, planned.tag, decide)
