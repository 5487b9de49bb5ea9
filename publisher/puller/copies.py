"""Where earlier pulls went. These notes are only hints: a copy is verified whenever it is used."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from publisher.artifact.ledger import Release
from publisher.artifact.manifest import Manifest, Record
from publisher.artifact.reading import held_components, read_manifest
from publisher.cache import cache_area, cache_root, key_of, write_entry
from publisher.errors import PublisherError
from publisher.puller.component_selection import components_named
from publisher.registry.reference import Reference
from publisher.registry.repository import Repository

ARTIFACTS = "artifacts"
NOTES = "pulls"


class Copy(Record):
    """`names` are the moving names that gave this release: its tag, an alias, or "" for the default."""

    folder: Path
    registry: str
    model: str
    tag: str
    release: int
    digest: str
    names: frozenset[str]
    pulled: datetime

    @cached_property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    def answers(self, reference: Reference) -> bool:
        if reference.number is None and reference.digest is None:
            return (reference.tag or "") in self.names
        return (
            reference.tag in (None, self.tag, *self.names)
            and reference.number in (None, self.release)
            and reference.digest in (None, self.digest)
        )


def _all() -> Iterator[Copy]:
    """The copies that are still where they were put."""
    for note in (cache_root() / NOTES).glob("*.json"):
        with contextlib.suppress(OSError, ValueError, PublisherError):
            copy = Copy.model_validate_json(note.read_bytes())
            if copy.manifest.digest == copy.digest:
                yield copy


def remember(repository: Repository, reference: Reference, tag: str, release: Release, folder: Path) -> None:
    moving = reference.number is None and reference.digest is None
    copy = Copy(
        folder=folder,
        registry=repository.registry.location,
        model=repository.model,
        tag=tag,
        release=release.number,
        digest=release.digest,
        names=frozenset({tag, reference.tag or ""} if moving else ()),
        pulled=datetime.now(UTC),
    )
    # A cache that cannot be written, as in many containers, must not fail a pull into another folder.
    with contextlib.suppress(OSError, ValueError):
        note = cache_area(NOTES) / f"{key_of(str(folder))}.json"
        with contextlib.suppress(OSError, ValueError):
            earlier = Copy.model_validate_json(note.read_bytes())
            if (earlier.registry, earlier.model, earlier.tag) == (copy.registry, copy.model, tag) and moving:
                copy = copy.model_copy(update={"names": copy.names | earlier.names})
        with write_entry(note) as file:
            file.write(copy.model_dump_json().encode())


def of(repository: Repository, reference: Reference | None, components: str | Sequence[str]) -> list[Copy]:
    """The copies that answer to the reference, or with None to any moving tag; the latest pull first."""
    found = [
        copy
        for copy in _all()
        if (copy.registry, copy.model) == (repository.registry.location, repository.model)
        and (copy.answers(reference) if reference else copy.names)
        and {*components_named(copy.manifest, components)} <= {*held_components(copy.folder, copy.manifest)}
    ]
    return sorted(found, key=lambda copy: copy.pulled, reverse=True)


def donors() -> dict[str, list[Path]]:
    """The files of earlier pulls, by SHA-256."""
    found: dict[str, list[Path]] = {}
    for copy in _all():
        for path, entry in copy.manifest.files.items():
            found.setdefault(entry.sha256, []).append(copy.folder / path)
    return found
