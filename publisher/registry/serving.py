"""Puts one variant's files on the Hub's main branch, for the tools that name no revision.

The Hub stores a large file once, however many branches list it. A file that someone else put on main, or
changed there, is never replaced or deleted.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import CHECKSUMS, MANIFEST, MAX_DOCUMENT_SIZE
from publisher.artifact.manifest import FileEntry
from publisher.artifact.ranking import rank, runs_on_any_cpu
from publisher.artifact.summary import Summary
from publisher.artifact.verification import refuse
from publisher.errors import PublisherError
from publisher.registry.branch import reused_files, uploads_of
from publisher.registry.index import Placed, Served
from publisher.registry.interface import MAIN, Changes
from publisher.registry.repository import Repository, Snapshot
from publisher.registry.transfer import compare_tree
from publisher.units import format_list

# The Hub counts a download for each request for this file. Loaders ask for it, and read nothing in it.
COUNTED_FILE = "config.json"
_COUNTED_CONTENT = b'{"comment": "The Hub counts downloads by the requests for this file."}\n'


@dataclass(frozen=True)
class Serving:
    """What main will hold, and the changes that bring it there. `obstacle` says why that is not as asked."""

    served: Served | None
    changes: Changes = field(default_factory=dict)
    obstacle: str | None = None


def featured_variant(offered: Mapping[str, Summary], default: str | None, served: Served | None) -> str:
    """With no default, the one that is served stays, so that nobody's program loads another tomorrow."""
    for tag in (default, served and served.tag):
        if tag and tag in offered:
            return tag
    return min(offered, key=lambda tag: (not runs_on_any_cpu(offered[tag].variant), rank(offered[tag]), tag))


def _is_loaded(path: str) -> bool:
    """Whether loaders read the file. Someone else's licence or picture leaves the model what it is."""
    return not path.startswith("samples/") if "/" in path else path in ("model_index.json", "sampling.json")


class _Main:
    """The files on main, told apart by their content."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._commit = repository, repository.refs.branches[MAIN]
        self.ids = repository.registry.content_ids(repository.model, self._commit)

    def holds(self, path: str, file: Placed) -> bool:
        if path not in self.ids or self.ids[path] == file.content_id:
            return path in self.ids
        # git names a small file differently when it is kept in LFS.
        data = self._repository.read(self._commit, path) if file.entry.size <= MAX_DOCUMENT_SIZE else None
        return data is not None and entry_of(data) == file.entry


def _entries(release: Snapshot) -> dict[str, FileEntry]:
    return release.files | {name: release.ledger.documents[name] for name in (MANIFEST, CHECKSUMS)}


def serve(repository: Repository, release: Snapshot | None) -> Serving:
    """How to make main hold the release's files, or with None to take ours away."""
    before = repository.index().served
    if (before and before.commit) == (release and release.commit):
        return Serving(before)
    main = _Main(repository)
    placed, entries = before.files if before else {}, _entries(release) if release else {}
    # Reading this one would count as a download. It never changes.
    counted = {} if COUNTED_FILE in main.ids or not release else {COUNTED_FILE: _COUNTED_CONTENT}
    stale = [path for path in placed if path not in entries and main.holds(path, placed[path])]
    if release is None:
        return Serving(None, dict.fromkeys(stale))

    # A file that we placed is left alone for as long as the release's does not change.
    kept = {
        path: placed[path]
        for path in entries.keys() & placed.keys() & main.ids.keys()
        if placed[path].entry == entries[path]
    }
    due = sorted(entries.keys() - kept.keys())
    ids = repository.registry.content_ids(repository.model, release.commit) if due else {}
    wanted = {path: Placed(entry=entries[path], content_id=ids.get(path)) for path in due}
    free = [
        path for path in due if path not in main.ids or (path in placed and main.holds(path, placed[path]))
    ]
    foreign = [
        path for path in due if path not in free and _is_loaded(path) and not main.holds(path, wanted[path])
    ]
    if foreign:
        obstacle = f"it has files of its own there, which are kept: {format_list(foreign, 3)}."
        return Serving(before, uploads_of(counted), obstacle)
    if free:
        refuse(release, compare_tree(release))
    files = dict(sorted((kept | {path: wanted[path] for path in free}).items()))
    served = Served(tag=release.tag, commit=release.commit, files=files)
    return Serving(served, {**uploads_of(counted), **reused_files(release, free), **dict.fromkeys(stale)})


def count_download(repository: Repository) -> None:
    """Ask for the file by which the Hub counts, as other loaders do. A pull does not depend on the answer."""
    if repository.registry.repo_id(repository.model) and (commit := repository.refs.branches.get(MAIN)):
        with contextlib.suppress(PublisherError):
            repository.read(commit, COUNTED_FILE)
