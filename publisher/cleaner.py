"""What may be deleted from the cache and from a registry. It is found first, to be shown."""

import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from publisher import events
from publisher.artifact.documents import LEDGER
from publisher.artifact.reading import read_manifest, unlisted_files
from publisher.artifact.replacement import edited_files
from publisher.artifact.staging import is_staging_area
from publisher.cache import cache_root, is_locked
from publisher.cache_entries import REBUILDABLE, Entry, entries_in, remove_entry, sizes_in
from publisher.cache_leases import is_held
from publisher.errors import VerificationError
from publisher.puller.copies import ARTIFACTS, NOTES
from publisher.registry.overview import update_overview
from publisher.registry.reference import release_tag
from publisher.registry.removal import expendable, remove_releases
from publisher.registry.repository import Repository


@dataclass(frozen=True)
class Removal:
    """`size` is the bytes that are freed."""

    subject: str
    items: tuple[str, ...]
    size: int
    carry_out: Callable[[], None] = field(repr=False)


def cache_removals(unused_days: float, pulled: bool) -> list[Removal]:
    """`pulled` includes the artifacts that pulls put in the cache, which `--offline` relies on."""
    cutoff = time.time() - unused_days * 86400
    found = {area: entries_in(area) for area in REBUILDABLE}
    if pulled:
        found |= {ARTIFACTS: _pulled_artifacts(), NOTES: entries_in(NOTES)}
    removals = []
    for area, entries in found.items():
        if unused := [entry for entry in entries if entry.used <= cutoff and not is_held(entry.path)]:
            names, size = tuple(entry.path.name for entry in unused), sum(entry.size for entry in unused)
            removals.append(
                Removal(str(cache_root() / area), names, size, functools.partial(_delete, unused))
            )
    return removals


def _pulled_artifacts() -> Iterator[Entry]:
    for path in sorted((cache_root() / ARTIFACTS).glob("*")):
        if path.is_dir() and not path.is_symlink() and _is_only_a_pull(path):
            yield Entry(path, sum(sizes_in(path).values()), path.stat().st_mtime)


def _is_only_a_pull(folder: Path) -> bool:
    """Whether a pull made the folder, and nobody has added to it or changed it."""
    if re.fullmatch(r"\..+-[0-9a-f]{8}\.partial", folder.name):
        return is_staging_area(folder) and not is_locked(folder.with_name(f"{folder.name}.lock"))
    if not re.fullmatch(r".+-[0-9a-f]{8}", folder.name) or not (folder / LEDGER).is_file():
        return False
    try:
        own = [*unlisted_files(folder, read_manifest(folder)), *edited_files(folder)]
    except VerificationError:
        return False
    if own:
        events.notice(f"{folder} is kept: {own[0]} was added or changed after the pull.")
    return not own


def _delete(entries: Sequence[Entry]) -> None:
    for entry in entries:
        remove_entry(entry.path)


def release_removal(repository: Repository, keep: int) -> Removal | None:
    """Each variant's old releases, and the files that only they or an interrupted upload need."""
    registry, model = repository.registry, repository.model
    doomed = {head.tag: [one.number for one in expendable(head, keep)] for head in repository.heads()}
    tags = tuple(release_tag(tag, number) for tag, numbers in doomed.items() for number in numbers)
    size = registry.garbage_size(model, tags)

    def carry_out() -> None:
        registry.prepare(model, public=False)
        registry.make_room(model, tags)
        for tag, numbers in doomed.items():
            if numbers:
                remove_releases(repository, tag, numbers)
        registry.collect_garbage(model)
        # Its index names each branch's commit. Its own last commit is then garbage too.
        if tags and update_overview(repository):
            registry.collect_garbage(model)

    return Removal(str(repository), tags, size, carry_out) if tags or size else None
