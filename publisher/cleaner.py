"""What may be deleted from the cache and from a registry. It is found first, to be shown."""

import functools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from publisher.cache import cache_root
from publisher.puller.copies import ARTIFACTS, NOTES
from publisher.registry.reference import release_tag
from publisher.registry.releases import expendable, remove_releases
from publisher.registry.repository import Repository

# By name, because PUBLISHER_CACHE may point at a folder that holds other things too.
_REBUILDABLE = (
    "archives",
    "cards",
    "components",
    "copies",
    "downloads",
    "hashes",
    "listings",
    "references",
    "templates",
)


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
    removals = []
    for area in (*_REBUILDABLE, *((ARTIFACTS, NOTES) if pulled else ())):
        folder = cache_root() / area
        if entries := sorted(entry for entry in folder.glob("*") if entry.lstat().st_mtime <= cutoff):
            names, size = tuple(entry.name for entry in entries), sum(map(_size, entries))
            removals.append(Removal(str(folder), names, size, functools.partial(_delete, entries)))
    return removals


def _size(entry: Path) -> int:
    if entry.is_symlink() or not entry.is_dir():
        return entry.lstat().st_size
    return sum(Path(parent, name).lstat().st_size for parent, _, names in os.walk(entry) for name in names)


def _delete(entries: Sequence[Path]) -> None:
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def release_removal(repository: Repository, keep: int) -> Removal | None:
    """Each variant's old releases, and the files that only they or an interrupted upload need."""
    registry, model = repository.registry, repository.model
    doomed = {head.tag: [one.number for one in expendable(head, keep)] for head in repository.variants()}
    tags = tuple(release_tag(tag, number) for tag, numbers in doomed.items() for number in numbers)
    size = registry.garbage_size(model, tags)

    def carry_out() -> None:
        registry.prepare(model, public=False)
        for tag, numbers in doomed.items():
            if numbers:
                remove_releases(repository, tag, numbers)
        registry.collect_garbage(model)

    return Removal(str(repository), tags, size, carry_out) if tags or size else None
