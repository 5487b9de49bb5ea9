"""An artifact as a folder."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from publisher import events
from publisher.artifact.bundle import Bundle
from publisher.artifact.disk import files_in, require_space
from publisher.artifact.documents import (
    CHECKSUMS,
    DOCUMENTS,
    MANIFEST,
    MAX_DOCUMENT_SIZE,
    PARTIAL,
    documents_of,
    parse_manifest,
)
from publisher.artifact.manifest import FileEntry, Manifest
from publisher.artifact.staging import Staging, staging
from publisher.errors import PublisherError, VerificationError
from publisher.families import NETWORK_OF
from publisher.recipe.names import choices_hint

# File managers leave these in any folder that they show.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def read_document(folder: Path, name: str) -> bytes | None:
    """At most one byte more than a document may have."""
    if not (folder / name).is_file():
        return None
    with (folder / name).open("rb") as file:
        return file.read(MAX_DOCUMENT_SIZE + 1)


def read_manifest(folder: Path) -> Manifest:
    data = read_document(Path(folder), MANIFEST)
    if data is None:
        inside = sorted(str(path.parent) for path in Path(folder).glob(f"*/{MANIFEST}"))
        hint = f" These are: {', '.join(inside)}." if inside else ""
        raise VerificationError(f"{folder} has no {MANIFEST}, so it is not an artifact.{hint}")
    return parse_manifest(data)


def held_components(folder: Path, manifest: Manifest) -> tuple[str, ...]:
    """All of the manifest's components, or those that a partial pull fetched."""
    marker = read_document(folder, PARTIAL)
    return tuple(name for name in manifest.components if marker is None or name.encode() in marker.split())


def select_components(manifest: Manifest, names: str | Sequence[str]) -> tuple[str, ...]:
    """All of them if none is named. `vae` is both of its halves."""
    chosen: set[str] = set()
    for name in [names] if isinstance(names, str) else names:
        matches = {one for one, network in NETWORK_OF.items() if name.lower() in (one, network)} & {
            *manifest.components
        }
        if not matches:
            hint = choices_hint(name, manifest.components)
            raise PublisherError(f"{manifest.name}:{manifest.tag} has no component {name}. {hint}")
        chosen |= matches
    return tuple(name for name in manifest.components if name in chosen or not chosen)


def files_for(manifest: Manifest, components: tuple[str, ...]) -> dict[str, FileEntry]:
    """The files of these components, and those that belong to none: configs, tokenizers, pictures."""
    unwanted = set(manifest.components) - set(components)
    listed = manifest.files | manifest.card_files
    return {path: entry for path, entry in listed.items() if path.split("/")[0] not in unwanted}


def unlisted_files(folder: Path, manifest: Manifest | None) -> list[str]:
    listed = {*manifest.files, *manifest.card_files, *DOCUMENTS} if manifest else set()
    return sorted(path for path in files_in(folder) - listed if path.split("/")[-1] not in _LITTER)


def require_replaceable(folder: Path) -> Manifest | None:
    """Refuse a folder whose replacement would lose anything of the user's. Gives its manifest, if any."""
    if folder.exists() and not folder.is_dir():
        raise PublisherError(f"{folder} is a file. Name a folder.")
    manifest, cause = None, ""
    if (folder / MANIFEST).exists() and (folder / CHECKSUMS).exists():
        try:
            manifest = read_manifest(folder)
        except VerificationError as error:
            cause = f" ({error})"
    if strangers := unlisted_files(folder, manifest):
        shown = ", ".join(strangers[:5]) + (f" and {len(strangers) - 5} more" if len(strangers) > 5 else "")
        raise PublisherError(
            f"{folder} holds files that publisher did not put there{cause}: {shown}. "
            "Move them away or name another folder; nothing was changed."
        )
    return manifest


@contextmanager
def replacing(destination: Path) -> Iterator[Staging]:
    """An empty stage for `write_artifact`. Building again is cheap, so a failure gives the space back."""
    with staging(destination, "build") as stage:
        try:
            require_replaceable(stage.destination)
            shutil.rmtree(stage.folder)
            stage.folder.mkdir()
            yield stage
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)


def write_artifact(bundle: Bundle, card: str, stage: Staging) -> None:
    """The destination is the old folder or the new one, never a mixture.

    Files that lie in the stage's workshop or in the old folder are moved. Others are copied.
    """
    manifest = bundle.manifest
    entries = manifest.files | manifest.card_files
    files = {path: content for path, content in bundle.contents.items() if isinstance(content, Path)}
    kept = {path for path, file in files.items() if file == stage.previous / path}
    moved = {path for path, file in files.items() if file.is_relative_to(stage.workshop)}
    written = {path: entry.size for path, entry in entries.items() if path not in kept | moved}
    require_space(stage.folder, sum(written.values()))
    with events.step(f"Writing {manifest.name}:{manifest.tag}", sum(written.values())) as advance:
        for path, size in written.items():
            content = bundle.contents[path]
            if isinstance(content, bytes):
                stage.place(path).write_bytes(content)
            else:
                shutil.copyfile(content, stage.place(path))
            advance(size)
    for path in moved:
        files[path].rename(stage.place(path))
    if stage.workshop.exists():
        shutil.rmtree(stage.workshop)
    for name, data in documents_of(manifest, card).items():
        stage.place(name).write_bytes(data)
    require_replaceable(stage.destination)
    stage.hand_over(keep=kept)
