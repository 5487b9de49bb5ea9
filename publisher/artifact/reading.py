"""Reading an artifact's folder."""

from pathlib import Path

from publisher.artifact.disk import files_in
from publisher.artifact.documents import (
    DOCUMENTS,
    MANIFEST,
    MAX_DOCUMENT_SIZE,
    PARTIAL,
    parse_manifest,
)
from publisher.artifact.manifest import FileEntry, Manifest
from publisher.cache_entries import LITTER
from publisher.errors import VerificationError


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


def files_for(manifest: Manifest, components: tuple[str, ...]) -> dict[str, FileEntry]:
    """The files of these components, and those that belong to none: configs, tokenizers, pictures."""
    unwanted = set(manifest.components) - set(components)
    listed = manifest.files | manifest.card_files
    return {path: entry for path, entry in listed.items() if path.split("/")[0] not in unwanted}


def unlisted_files(folder: Path, manifest: Manifest | None) -> list[str]:
    listed = {*manifest.files, *manifest.card_files, *DOCUMENTS} if manifest else set()
    return sorted(path for path in files_in(folder) - listed if path.split("/")[-1] not in LITTER)
