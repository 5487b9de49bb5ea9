"""Whether a folder holds exactly the artifact that its manifest names."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from publisher import events
from publisher.artifact.checksums import entry_of, sha256sums
from publisher.artifact.disk import chunks_of
from publisher.artifact.documents import CARD, CHECKSUMS, LEDGER, decode
from publisher.artifact.external_data import external_locations
from publisher.artifact.ledger import Ledger
from publisher.artifact.manifest import FileEntry, Manifest
from publisher.artifact.parallel import for_each_file, reported
from publisher.artifact.reading import (
    files_for,
    held_components,
    read_document,
    read_manifest,
    unlisted_files,
)
from publisher.errors import VerificationError

# What git and huggingface_hub keep in a folder that they download.
_BOOKKEEPING = re.compile(r"\.gitattributes|\.git/.*|\.cache/huggingface/.*")


@dataclass(frozen=True, order=True)
class Difference:
    path: str
    kind: Literal["missing", "extra", "changed", "unsafe"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.path}" + (f" ({self.detail})" if self.detail else "")


@dataclass(frozen=True)
class Report:
    """`components` are those that were looked at: fewer than the manifest's after a partial pull."""

    manifest: Manifest
    components: tuple[str, ...]
    differences: tuple[Difference, ...]


def refuse(subject: object, differences: Iterable[Difference]) -> None:
    if lines := "".join(f"\n  {difference}" for difference in sorted(differences)):
        raise VerificationError(f"{subject} does not match its manifest:{lines}")


def verify_folder(folder: Path) -> Report:
    """Every difference at once. Hashes every byte with SHA-256."""
    manifest = read_manifest(folder)
    components = held_components(folder, manifest)
    expected = files_for(manifest, components)
    if (ledger := read_document(folder, LEDGER)) is not None:
        expected |= decode(Ledger, ledger, LEDGER).documents
    expected[CHECKSUMS] = entry_of(sha256sums(manifest.files))

    found = compare_files(folder, expected, f"Verifying {manifest.name}:{manifest.tag}")
    intact = expected.keys() - {difference.path for difference in found}
    found += unsafe_graphs({path: folder / path for path in intact}, manifest)
    if CARD not in expected and not (folder / CARD).is_file():
        found.append(Difference(CARD, "missing"))
    unchecked = [path for path in manifest.files.keys() - expected.keys() if (folder / path).exists()]
    extra = [*unlisted_files(folder, manifest), *unchecked]
    found += [Difference(path, "extra") for path in extra if not _BOOKKEEPING.fullmatch(path)]
    return Report(manifest, components, tuple(sorted(found)))


def compare_files(folder: Path, expected: Mapping[str, FileEntry], label: str) -> list[Difference]:
    def compare(path: str) -> Difference | None:
        if not (folder / path).is_file():
            return Difference(path, "missing")
        size = (folder / path).stat().st_size
        if size != expected[path].size:
            return Difference(path, "changed", f"{size} bytes, not {expected[path].size}")
        return compare_content(path, reported(chunks_of(folder / path), advance), expected[path])

    with events.step(label, sum(entry.size for entry in expected.values())) as advance:
        return [found for found in for_each_file(compare, expected) if found]


def compare_content(path: str, chunks: Iterable[bytes], entry: FileEntry) -> Difference | None:
    """Hashes each chunk on another thread while the next one arrives."""
    sha256, size = hashlib.sha256(), 0
    hashing: Future[None] | None = None
    with ThreadPoolExecutor(1) as pool:
        for chunk in chunks:
            size += len(chunk)
            if size > entry.size:
                return Difference(path, "changed", f"more than {entry.size} bytes")
            if hashing:
                hashing.result()
            hashing = pool.submit(sha256.update, chunk)
    if (size, sha256.hexdigest()) != (entry.size, entry.sha256):
        return Difference(path, "changed", "another SHA-256")
    return None


def unsafe_graphs(files: Mapping[str, Path], manifest: Manifest) -> list[Difference]:
    """Graphs that would make a runtime read a file that the manifest does not list."""
    found = []
    for path, file in files.items():
        if not path.lower().endswith(".onnx"):
            continue
        try:
            locations = external_locations(file)
        except ValueError as error:
            found.append(Difference(path, "unsafe", f"not an ONNX graph: {error}"))
            continue
        # Not normalised: the manifest's paths are plain, so `..` and absolute paths match none of them.
        found += [
            Difference(path, "unsafe", f"its external data {location!r} is not a file of the artifact")
            for location in sorted(locations)
            if posixpath.join(posixpath.dirname(path), location) not in manifest.files
        ]
    return found
