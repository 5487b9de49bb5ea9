"""Writing an artifact over an earlier one, without losing anything that the user put there or changed."""

import itertools
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from publisher import events
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import entry_of, has_content, sha256sums
from publisher.artifact.disk import files_in, is_real_file, require_space, try_reflink
from publisher.artifact.documents import (
    CARD,
    CHECKSUMS,
    DOCUMENTS,
    LEDGER,
    MANIFEST,
    MAX_DOCUMENT_SIZE,
    PARTIAL,
    decode,
    documents_of,
    encode,
)
from publisher.artifact.ledger import Ledger
from publisher.artifact.manifest import FileEntry, Manifest
from publisher.artifact.reading import read_document, read_manifest, unlisted_files
from publisher.artifact.staging import Staging, copy_access, staging
from publisher.errors import PublisherError, VerificationError
from publisher.units import format_list

# A built folder has no release.json to vouch for its card and manifest, so the card ends in their hashes.
_SEAL = re.compile(rb"\n<!-- publisher [0-9a-f]{32} (?P<manifest>[0-9a-f]{32}) -->\n")


def _sealed(card: bytes, manifest: bytes) -> bytes:
    return card + f"\n<!-- publisher {entry_of(card).xxh3} {entry_of(manifest).xxh3} -->\n".encode()


def require_replaceable(folder: Path, model: str) -> Manifest | None:
    """Refuse a folder that holds anything but an artifact of this model. Gives its manifest, if any."""
    if folder.exists() and not folder.is_dir():
        raise PublisherError(f"{folder} is a file. Name a folder.")
    manifest, cause = None, ""
    if (folder / MANIFEST).exists() and (folder / CHECKSUMS).exists():
        try:
            manifest = read_manifest(folder)
        except VerificationError as error:
            cause = f" ({error})"
    if strangers := unlisted_files(folder, manifest):
        raise PublisherError(
            f"{folder} holds files that publisher did not put there{cause}: {format_list(strangers, 5)}. "
            "Move them away or name another folder; nothing was changed."
        )
    if manifest and manifest.name.lower() != model.lower():
        raise PublisherError(
            f"{folder} holds another model, {manifest.name}:{manifest.tag}, which {model} would replace. "
            "Delete it or name another folder; nothing was changed."
        )
    return manifest


def edited_files(folder: Path, intact: Collection[str] = ()) -> list[str]:
    """An artifact's files that cannot be shown to be as publisher wrote them. `intact` are not read."""
    try:
        manifest = read_manifest(folder)
    except VerificationError:
        return []
    expected = manifest.files | manifest.card_files | {CHECKSUMS: entry_of(sha256sums(manifest.files))}
    proven = {*intact, PARTIAL}
    with suppress(VerificationError):
        expected |= decode(Ledger, read_document(folder, LEDGER) or b"", LEDGER).documents
        proven.add(LEDGER)
    card, listing = (read_document(folder, name) or b"" for name in (CARD, MANIFEST))
    seal = _SEAL.search(card)
    vouched = expected[MANIFEST].xxh3 if MANIFEST in expected else seal and seal["manifest"].decode()
    present = {*expected, *DOCUMENTS} & files_in(folder)
    if vouched == entry_of(listing).xxh3:
        proven |= {MANIFEST, CARD} if card == _sealed(_SEAL.sub(b"", card), listing) else {MANIFEST}
    elif vouched:
        # A manifest that was edited may have been made to fit edited files.
        return sorted(present - proven)
    return sorted(
        path
        for path in present - proven
        if path not in expected or not has_content(folder / path, expected[path])
    )


def hand_over(stage: Staging, model: str, keep: Collection[str]) -> None:
    """Put the staged folder in place, with the files in `keep` from the old one. Edited files are saved."""
    # Building or downloading takes long enough for files to appear.
    require_replaceable(stage.destination, model)
    if edited := edited_files(stage.previous, keep):
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        places = (stage.destination.with_name(f"{stage.destination.name}.edited{end}") for end in endings)
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        copy_access(stage.previous, aside)
        for path in edited:
            file = stage.previous / path
            (aside / path).parent.mkdir(parents=True, exist_ok=True)
            # Documents are copied, so that the old folder is still known as ours if the swap fails.
            if file.lstat().st_size <= MAX_DOCUMENT_SIZE:
                shutil.copy2(file, aside / path, follow_symlinks=False)
            else:
                file.rename(aside / path)
        events.notice(f"Kept in {aside}, because they may have been edited: {format_list(edited, 5)}.")
    stage.hand_over(keep)


@contextmanager
def replacing(destination: Path, model: str) -> Iterator[Staging]:
    """An empty stage for `write_artifact`. Building again is cheap, so a failure gives the space back."""
    with staging(destination, None) as stage:
        try:
            require_replaceable(stage.destination, model)
            yield stage
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)


def write_artifact(bundle: Bundle, card: str, stage: Staging) -> None:
    """Write the bundle to the stage's destination, which is the old folder or the new one, never a mixture.

    Files that lie in the stage's workshop or in the old folder are moved. Others are copied, and so is a
    file for each further path that it has.
    """
    manifest = bundle.manifest
    entries = manifest.files | manifest.card_files
    files = {path: content for path, content in bundle.contents.items() if isinstance(content, Path)}
    kept = {path for path, file in files.items() if _is_in_place(stage.previous, path, file, entries[path])}
    moved = {file: path for path, file in files.items() if file.is_relative_to(stage.workshop)}
    written = {path: entry.size for path, entry in entries.items() if path not in {*kept, *moved.values()}}
    require_space(stage.folder, sum(written.values()))
    # Where each file is in the stage. A copy of that can share its blocks, wherever the cache lies.
    staged = {file: file.rename(stage.place(path)) for file, path in moved.items()}
    with events.step(f"Writing {manifest.name}:{manifest.tag}", sum(written.values())) as advance:
        for path, size in written.items():
            content, target = bundle.contents[path], stage.place(path)
            if isinstance(content, bytes):
                target.write_bytes(content)
            else:
                source = staged.get(content, content)
                if not try_reflink(source, target):
                    shutil.copyfile(source, target)
                staged[content] = target
            advance(size)
    if stage.workshop.exists():
        shutil.rmtree(stage.workshop)
    documents = documents_of(manifest, card) | {CARD: _sealed(card.encode(), encode(manifest))}
    for name, data in documents.items():
        stage.place(name).write_bytes(data)
    hand_over(stage, manifest.name, kept)


def _is_in_place(previous: Path, path: str, file: Path, entry: FileEntry) -> bool:
    """Tell whether the old folder has this file at this path: the file itself, or its copy of it."""
    old = previous / path
    is_copy = file.is_relative_to(previous) and file != old
    return is_real_file(old) and has_content(old, entry) if is_copy else file == old
