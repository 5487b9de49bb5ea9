"""Getting a release's files, each verified as its bytes go by."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path

from publisher import events
from publisher.artifact.checksums import entry_of, sha256sums
from publisher.artifact.disk import chunks_of, require_space, try_reflink, written_to
from publisher.artifact.documents import CHECKSUMS, LEDGER
from publisher.artifact.equal_files import paths_by_content
from publisher.artifact.manifest import FileEntry
from publisher.artifact.parallel import Advance, for_each_file, reported
from publisher.artifact.verification import Difference, Report, compare_content, refuse, unsafe_graphs
from publisher.registry.repository import Snapshot

# A file's bytes from an offset on.
Stream = Callable[[str, int], Generator[bytes, None, None]]

# The Hub puts this in every repository, and adds to it by itself.
ATTRIBUTES = ".gitattributes"
# Copying less than this, such as a tokenizer, is over before a line of progress could be read.
_COPY_WORTH_A_STEP = 16 * 2**20


def stream_of(snapshot: Snapshot) -> Stream:
    return functools.partial(snapshot.repository.registry.stream, snapshot.repository.model, snapshot.commit)


def _expected(snapshot: Snapshot) -> dict[str, FileEntry]:
    checksums = entry_of(sha256sums(snapshot.manifest.files))
    return snapshot.ledger.documents | snapshot.files | {CHECKSUMS: checksums}


def compare_tree(snapshot: Snapshot) -> list[Difference]:
    """What the registry's listing shows to be wrong, with no download."""
    tree = snapshot.repository.registry.tree(snapshot.repository.model, snapshot.commit)
    expected = _expected(snapshot)
    found = [Difference(path, "extra") for path in tree.keys() - expected.keys() - {LEDGER, ATTRIBUTES}]
    for path, entry in expected.items():
        if path not in tree:
            found.append(Difference(path, "missing"))
        elif tree[path] != entry.size:
            found.append(Difference(path, "changed", f"{tree[path]} bytes, not {entry.size}"))
    return found


def fetch(
    subject: object,
    files: Mapping[str, FileEntry],
    stream: Stream,
    folder: Path,
    donors: Mapping[str, Sequence[Path]],
) -> None:
    """Complete and verify the files in `folder`. Of equal files, one is fetched and then copied.

    `donors` are local files, by SHA-256, that may spare a download.
    """
    # The path that an interrupted run got furthest with is the one to fetch.
    original_of = {
        entry: max(paths, key=lambda path: _size_of(folder / path))
        for entry, paths in paths_by_content(files).items()
    }
    originals = {path: entry for entry, path in original_of.items()}
    duplicates = {path: entry for path, entry in files.items() if path not in originals}

    def fetch_original(path: str) -> Difference | None:
        local = [donor for donor in donors.get(files[path].sha256, ()) if donor.is_file()]
        # Twice, since what an interrupted run left may be wrong, and so may one transfer.
        return _obtain(folder, path, files[path], [*local, stream, stream], advance)

    def copy_original(path: str) -> Difference | None:
        original = folder / original_of[files[path]]
        return _obtain(folder, path, files[path], [original, original], advance)

    require_space(folder, sum(entry.size - _size_of(folder / path) for path, entry in files.items()))
    with events.step(f"Fetching {subject}", sum(entry.size for entry in originals.values())) as advance:
        refuse(subject, filter(None, for_each_file(fetch_original, originals)))
    with _copy_step(subject, sum(entry.size for entry in duplicates.values())) as advance:
        refuse(subject, filter(None, for_each_file(copy_original, duplicates)))


def _copy_step(subject: object, size: int) -> contextlib.AbstractContextManager[Advance]:
    if size < _COPY_WORTH_A_STEP:
        return contextlib.nullcontext(lambda _: None)
    return events.step(f"Copying the equal files of {subject}", size)


def _obtain(
    folder: Path, path: str, entry: FileEntry, sources: Sequence[Path | Stream], advance: Advance
) -> Difference | None:
    """Complete a file from each source in turn until it is right, or else give the last difference."""
    target = folder / path
    target.parent.mkdir(parents=True, exist_ok=True)
    for source in sources:
        if isinstance(source, Path):
            if not _size_of(target):
                try_reflink(source, target)
            rest = functools.partial(chunks_of, source)
        else:
            rest = functools.partial(source, path)
        if (difference := _complete(target, path, entry, rest, advance)) is None:
            return None
        target.unlink()
    return difference


def _size_of(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _complete(
    target: Path,
    path: str,
    entry: FileEntry,
    source: Callable[[int], Generator[bytes, None, None]],
    advance: Advance,
) -> Difference | None:
    held = _size_of(target)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(target.open("ab"))
        start = stack.enter_context(contextlib.closing(chunks_of(target)))
        rest = stack.enter_context(contextlib.closing(source(held))) if held < entry.size else ()
        chunks = itertools.chain(reported(start, advance), written_to(reported(rest, advance), file))
        return compare_content(path, chunks, entry)


def verify_release(snapshot: Snapshot) -> Report:
    """Every difference between a registry's files and their manifest. Keeps no weights on disk."""
    found = compare_tree(snapshot)
    known = {difference.path for difference in found}
    files = {path: entry for path, entry in _expected(snapshot).items() if path not in known}

    def one(path: str) -> list[Difference]:
        source = functools.partial(stream_of(snapshot), path)
        if not path.lower().endswith(".onnx"):
            with contextlib.closing(source(0)) as chunks:
                difference = compare_content(path, reported(chunks, advance), files[path])
            return [difference] if difference else []
        with tempfile.TemporaryDirectory() as folder:
            graph = Path(folder, "graph")
            difference = _complete(graph, path, files[path], source, advance)
            return [difference] if difference else unsafe_graphs({path: graph}, snapshot.manifest)

    with events.step(f"Verifying {snapshot}", sum(entry.size for entry in files.values())) as advance:
        found += itertools.chain.from_iterable(for_each_file(one, files))
    return Report(snapshot.manifest, tuple(snapshot.manifest.components), tuple(sorted(found)))
