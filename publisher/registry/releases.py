"""What a variant's branch can do: take a build, take a new card, step back, forget old releases."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from publisher import events
from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import LEDGER, MAX_DOCUMENT_SIZE
from publisher.artifact.ledger import Ledger, Release
from publisher.artifact.manifest import Manifest
from publisher.artifact.verification import refuse
from publisher.errors import RegistryError, VerificationError
from publisher.registry.branch import Move, move_branch, uploads_of
from publisher.registry.interface import Changes, Stored, Upload
from publisher.registry.reference import release_tag
from publisher.registry.repository import Repository, Snapshot
from publisher.registry.transfer import ATTRIBUTES, compare_tree

Effect = Literal["released", "same digest", "withdrawn"]

_KEYS_KEPT = 10


@dataclass(frozen=True)
class Offer:
    """An artifact for a branch. `contents` is asked only for the files that the branch lacks."""

    manifest: Manifest
    documents: dict[str, bytes]
    contents: Callable[[Collection[str]], Mapping[str, Path | bytes]]
    signer: str | None
    inputs: dict[str, str]
    portable_card: str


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
        held = () if copy_of or ledger.release.digest == manifest.digest else ledger.withdrawn
        return next((one for one in held if one.digest == manifest.digest), None)

    def made(ledger: Ledger) -> Release | None:
        return next(
            (r for r in ledger.releases if r.digest == manifest.digest and r.number not in known), None
        )

    def decide(head: Snapshot | None) -> Move | None:
        if head and (held := withdrawn(head.ledger)):
            ledger = head.ledger.model_copy(update={"releases": _with_key(head.ledger, held, manifest)})
            return None if ledger == head.ledger else Move(f"Record a build of {tag}", ledger, {})
        if head and head.ledger.release.digest == manifest.digest:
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
        lacking, stale = _changes(repository, head, manifest, offer.documents, repair)
        if head and ledger == head.ledger and not (lacking or stale):
            return None
        contents = offer.contents(lacking)
        uploads = {path: Upload(contents[path], files[path]) for path in lacking}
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
        size=sum(entry.size for entry in manifest.files.values()),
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


def _changes(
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


def release_before(snapshot: Snapshot) -> Snapshot:
    head = snapshot.repository.variant(snapshot.tag)
    earlier = [
        one.number for one in head.ledger.releases if one.number < snapshot.ledger.current and not one.removed
    ]
    if not earlier:
        raise RegistryError(f"There is no release before {snapshot}.")
    return snapshot.repository.release(head, max(earlier))


def roll_back(target: Snapshot) -> None:
    """Move the tag to an existing release. Large files are reused where they lie."""
    repository, number = target.repository, target.ledger.current
    refuse(target, compare_tree(target))

    def decide(head: Snapshot | None) -> Move | None:
        if head is None or head.ledger.current == number:
            return None
        repository.release(head, number)  # Fails if it has been removed meanwhile.
        if head.ledger.signer and not target.ledger.signer:
            events.notice(f"{target} is not signed, so pulls that require a signer will refuse it.")
        lacking, stale = _changes(repository, head, target.manifest, target.ledger.documents, repair=False)
        # The Hub's client would copy a small file by downloading it and committing whatever arrives.
        large = {path for path in lacking if target.files[path].size > MAX_DOCUMENT_SIZE}
        small = {path: target.document(path) for path in {*lacking, *target.ledger.documents} - large}
        restored: Changes = {**uploads_of(small), **dict.fromkeys(large, Stored(target.commit))}
        ledger = target.ledger.model_copy(update={"releases": head.ledger.releases})
        return Move(f"Roll {target.tag} back to r{number}", ledger, {**restored, **dict.fromkeys(stale)})

    repository.registry.prepare(repository.model, public=False)
    move_branch(repository, target.tag, decide)


def expendable(head: Snapshot, keep: int) -> list[Release]:
    """All but the newest `keep` releases and the current one, which is all that a tag or an alias needs."""
    tags = head.repository.refs.tags
    kept = [one for one in head.ledger.releases if not one.removed]
    spared = {head.ledger.release, *kept[max(0, len(kept) - keep) :]}
    return [
        one
        for one in head.ledger.releases
        if one not in spared and (not one.removed or release_tag(head.tag, one.number) in tags)
    ]


def remove_releases(repository: Repository, tag: str, numbers: Collection[int]) -> None:
    """The history is marked first, so that no rollback can reach for a release while its tag goes."""

    def decide(head: Snapshot | None) -> Move | None:
        if head is None:
            return None
        doomed = set(numbers) - {head.ledger.current}
        releases = tuple(
            one.model_copy(update={"removed": True}) if one.number in doomed else one
            for one in head.ledger.releases
        )
        ledger = head.ledger.model_copy(update={"releases": releases})
        return None if ledger == head.ledger else Move(f"Remove old releases of {tag}", ledger, {})

    for one in move_branch(repository, tag, decide).ledger.releases:
        if one.removed and release_tag(tag, one.number) in repository.refs.tags:
            repository.registry.delete_tag(repository.model, release_tag(tag, one.number))
