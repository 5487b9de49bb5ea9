"""An argument that is either an artifact's folder or a reference."""

from pathlib import Path

from publisher.artifact.documents import MANIFEST, SIGNATURE
from publisher.artifact.manifest import Manifest
from publisher.artifact.reading import read_document, read_manifest
from publisher.errors import RecipeError, RegistryError
from publisher.registry.reference import Destination
from publisher.registry.repository import Snapshot, find

FolderOrRelease = Path | Snapshot


def open_folder_or_release(text: str, source: Destination | None) -> FolderOrRelease:
    """An existing folder, unless a registry is named."""
    if source is None and Path(text).is_dir():
        return Path(text)
    # A mistyped path looks like NAMESPACE/MODEL, and is none of the Hub's business.
    if source is None and "/" in text and ":" not in text and "@" not in text and Path(text).parent.is_dir():
        raise RecipeError(f"There is no folder {text}. For a repository of the Hub, write hf://{text}.")
    try:
        return find(text, source)
    except (RecipeError, RegistryError) as error:
        if source is None and ":" not in text:
            raise type(error)(f"There is no folder {text}. As a reference: {error}") from None
        raise


def manifest_of(subject: FolderOrRelease) -> Manifest:
    return read_manifest(subject) if isinstance(subject, Path) else subject.manifest


def signed_documents(subject: FolderOrRelease) -> dict[str, bytes]:
    """The manifest and, if there is one, its signature."""
    if isinstance(subject, Path):
        return {name: data for name in (MANIFEST, SIGNATURE) if (data := read_document(subject, name))}
    subject.require_own_name()
    return {
        name: subject.document(name) for name in (MANIFEST, SIGNATURE) if name in subject.ledger.documents
    }
