"""The files that describe an artifact: their names, and how they are written and, untrusted, read."""

import json
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import TypeVar

from pydantic import ValidationError

from publisher.artifact.checksums import digest_of, sha256sums
from publisher.artifact.manifest import FORMAT_VERSION, FileEntry, Manifest, Record
from publisher.errors import VerificationError

MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"
CARD = "README.md"
SIGNATURE = "model.sig"
LEDGER = "release.json"
PARTIAL = "PARTIAL"
DOCUMENTS = (MANIFEST, CHECKSUMS, CARD, SIGNATURE, LEDGER, PARTIAL)

MAX_DOCUMENT_SIZE = 16 * 2**20
MAX_FILES = 10_000
MAX_ARTIFACT_SIZE = 500 * 10**9

# A name that means one plain file on Linux, macOS and Windows alike, and needs no escape in SHA256SUMS.
_NAME = re.compile(
    r'(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))(?![. ])[^\x00-\x1f\x7f<>:"/\\|?*]+(?<![. ])', re.I
)
_HASHES = re.compile(r"[0-9a-f]{64} [0-9a-f]{32}")

R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode() + b"\n"


def documents_of(manifest: Manifest, card: str) -> dict[str, bytes]:
    return {MANIFEST: encode(manifest), CHECKSUMS: sha256sums(manifest.files), CARD: card.encode()}


def decode(kind: type[R], data: bytes, name: str) -> R:
    """Read a JSON document that has a format version."""
    if len(data) > MAX_DOCUMENT_SIZE:
        raise VerificationError(f"{name} is larger than the limit of {MAX_DOCUMENT_SIZE // 2**20} MiB.")
    try:
        fields = json.loads(data)
        json.dumps(fields, ensure_ascii=False).encode()  # Fails on half of a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise VerificationError(f"{name} is not valid JSON: {error}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise VerificationError(f"{name} has no format version, so publisher did not write it.")
    if version > FORMAT_VERSION:
        raise VerificationError(
            f"{name} has format version {version}, and this publisher reads up to {FORMAT_VERSION}. "
            "Upgrade publisher."
        )
    try:
        record = kind.model_validate(fields)
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, item['loc']))!r}: {item['msg']}" for item in error.errors()[:5])
        raise VerificationError(f"{name} is malformed: {'; '.join(causes)}") from None
    try:
        record.model_dump_json()  # Unknown fields are kept, and must be fit to be written back.
    except ValueError:
        raise VerificationError(f"{name} is malformed: a field is nested too deeply.") from None
    return record


def parse_manifest(data: bytes) -> Manifest:
    """A manifest whose paths are safe to write, whose sizes are sane and whose digest is its own."""
    manifest = decode(Manifest, data, MANIFEST)
    entries = [*manifest.files.items(), *manifest.card_files.items()]
    if len(entries) > MAX_FILES:
        raise VerificationError(f"{MANIFEST} lists {len(entries)} files; the limit is {MAX_FILES}.")
    faults = [*_path_faults([path for path, _ in entries]), *_entry_faults(entries)]
    if not manifest.components:
        faults.append("it has no components")
    if not faults and manifest.digest != digest_of(manifest.files):
        faults.append("its digest is not that of the files it lists")
    if faults:
        raise VerificationError(f"{MANIFEST} is refused: {'; '.join(faults[:10])}.")
    return manifest


def _path_faults(paths: list[str]) -> Iterable[str]:
    taken = {name.casefold() for name in DOCUMENTS}
    folders: set[str] = set()
    for path in paths:
        if len(path) > 200 or not path.isprintable() or not all(map(_NAME.fullmatch, path.split("/"))):
            yield f"{path[:200]!r} is not a plain path inside the folder"
            continue
        if path.casefold() in taken:
            yield f"{path!r} takes the name of another file"
        taken.add(path.casefold())
        folders.update(map(str, PurePosixPath(path.casefold()).parents))
    for path in sorted(taken & folders):
        yield f"{path!r} is both a file and a folder"


def _entry_faults(entries: list[tuple[str, FileEntry]]) -> Iterable[str]:
    for path, entry in entries:
        if entry.size < 0:
            yield f"{path!r} has a negative size"
        if not _HASHES.fullmatch(f"{entry.sha256} {entry.xxh3}"):
            yield f"{path!r} has a malformed hash"
    if sum(entry.size for _, entry in entries) > MAX_ARTIFACT_SIZE:
        yield f"the size of its files is over the limit of {MAX_ARTIFACT_SIZE // 10**9} GB"
