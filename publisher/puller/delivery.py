"""Bringing a folder to exactly one release, fetching only what it lacks."""

import shutil
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from publisher import events
from publisher.artifact.checksums import entry_of
from publisher.artifact.disk import chunks_of, files_in, is_real_file
from publisher.artifact.documents import (
    DOCUMENTS,
    LEDGER,
    MANIFEST,
    PARTIAL,
    decode,
    parse_manifest,
)
from publisher.artifact.equal_files import distinct_size
from publisher.artifact.ledger import Ledger
from publisher.artifact.manifest import FileEntry, Manifest
from publisher.artifact.reading import files_for, held_components, read_document, read_manifest
from publisher.artifact.replacement import hand_over, require_replaceable
from publisher.artifact.staging import is_read_only, staging
from publisher.artifact.verification import Difference, compare_files, refuse, unsafe_graphs
from publisher.cache import key_of
from publisher.errors import PublisherError, VerificationError
from publisher.puller import copies
from publisher.registry.transfer import Stream, fetch


@dataclass(frozen=True)
class ReleaseFiles:
    """A release and a way to its files. `documents` holds the files that the manifest does not list."""

    name: str
    tag: str
    manifest: Manifest
    documents: dict[str, bytes]
    stream: Stream

    @classmethod
    def of_folder(cls, name: str, tag: str, folder: Path) -> Self:
        ledger = read_document(folder, LEDGER)
        if ledger is None:
            raise VerificationError(f"{folder} has lost {LEDGER}. Pull it again without --offline.")
        entries = decode(Ledger, ledger, LEDGER).documents
        documents = {document: read_document(folder, document) or b"" for document in entries}
        refuse(
            folder,
            [Difference(one, "changed") for one in entries if entry_of(documents[one]) != entries[one]],
        )
        manifest = parse_manifest(documents.get(MANIFEST, b""))
        documents[LEDGER] = ledger

        def stream(path: str, offset: int) -> Generator[bytes, None, None]:
            if not (folder / path).is_file():
                refuse(folder, [Difference(path, "missing")])
            return chunks_of(folder / path, offset)

        return cls(name, tag, manifest, documents, stream)


def deliver(
    release: ReleaseFiles,
    folder: Path,
    wanted: tuple[str, ...],
    before_download: Callable[[], None],
    dry_run: bool,
) -> tuple[tuple[str, ...], int]:
    """Bring the folder to the release. Gives the components that it then holds, and the bytes it lacked."""
    manifest = release.manifest
    # A read-only folder can be verified, and needs no lock for that.
    if dry_run or is_read_only(folder):
        wanted = _with_held(folder, manifest, wanted)
        files = files_for(manifest, wanted)
        intact = _intact(folder, files, release.name)
        if dry_run:
            before_download()
        elif files.keys() - intact or not _is_finished(folder, manifest, files, _documents(release, wanted)):
            raise PublisherError(
                f"{folder} does not hold {release.name} as it is published, and is "
                "read-only. Name a folder that can be written with -o."
            )
        else:
            refuse(release.name, unsafe_graphs({path: folder / path for path in files}, manifest))
        return wanted, _lacking_size(files, intact)

    with staging(folder, key_of(manifest.digest, wanted, sorted(release.documents))) as stage:
        wanted = _with_held(folder, manifest, wanted)
        files, documents = files_for(manifest, wanted), _documents(release, wanted)
        intact = _intact(stage.previous, files, release.name)
        lacking = {path: entry for path, entry in files.items() if path not in intact}
        if lacking:
            before_download()
            donors = copies.donors() | {files[path].sha256: [stage.previous / path] for path in intact}
            fetch(release.name, lacking, release.stream, stage.folder, donors)
        places = {path: (stage.previous if path in intact else stage.folder) / path for path in files}
        if unsafe := unsafe_graphs(places, manifest):
            shutil.rmtree(stage.folder)
            refuse(release.name, unsafe)
        if lacking or not _is_finished(folder, manifest, files, documents):
            for name, data in documents.items():
                stage.place(name).write_bytes(data)
            for path in files_in(stage.folder) - lacking.keys() - documents.keys():
                (stage.folder / path).unlink()  # An earlier run's, and not verified by this one.
            hand_over(stage, manifest.name, intact)
    return wanted, _lacking_size(files, intact)


def _lacking_size(files: dict[str, FileEntry], intact: set[str]) -> int:
    """Count the bytes of the contents that the folder has under no path, each once."""
    return distinct_size(set(files.values()) - {files[path] for path in intact})


def _documents(release: ReleaseFiles, held: tuple[str, ...]) -> dict[str, bytes]:
    is_partial = len(held) < len(release.manifest.components)
    return release.documents | (
        {PARTIAL: "".join(f"{name}\n" for name in held).encode()} if is_partial else {}
    )


def _with_held(folder: Path, manifest: Manifest, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Pulling one more component adds to the folder. Refuses a folder that holds the user's own files."""
    previous = require_replaceable(folder, manifest.name)
    same_variant = previous and (previous.name, previous.tag) == (manifest.name, manifest.tag)
    held = held_components(folder, previous) if previous and same_variant else ()
    return tuple(name for name in manifest.components if name in wanted or name in held)


def _intact(folder: Path, files: dict[str, FileEntry], name: str) -> set[str]:
    try:
        previous = read_manifest(folder)
    except VerificationError:
        return set()
    claimed = previous.files | previous.card_files
    candidates = {
        path: entry
        for path, entry in files.items()
        if claimed.get(path) == entry and is_real_file(folder / path)
    }
    if not candidates:
        return set()
    damaged = sorted(difference.path for difference in compare_files(folder, candidates, f"Verifying {name}"))
    if damaged:
        events.notice(f"Changed since they were pulled, and fetched again: {', '.join(damaged)}.")
    return candidates.keys() - damaged


def _is_finished(
    folder: Path, manifest: Manifest, files: dict[str, FileEntry], documents: dict[str, bytes]
) -> bool:
    surplus = (manifest.files.keys() - files.keys()) & files_in(folder)
    return not surplus and all(read_document(folder, name) == documents.get(name) for name in DOCUMENTS)
