"""File hashes, SHA256SUMS and the digest."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import xxhash

from publisher.artifact.disk import chunks_of
from publisher.artifact.manifest import FileEntry


class FileHasher:
    """Hashes a file as its bytes go by."""

    def __init__(self) -> None:
        self._size = 0
        self._sha256 = hashlib.sha256()
        self._xxh3 = xxhash.xxh3_128()

    def update(self, data: bytes | memoryview) -> None:
        self._size += len(data)
        self._sha256.update(data)
        self._xxh3.update(data)

    def entry(self) -> FileEntry:
        return FileEntry(size=self._size, sha256=self._sha256.hexdigest(), xxh3=self._xxh3.hexdigest())


def entry_of(data: bytes) -> FileEntry:
    hasher = FileHasher()
    hasher.update(data)
    return hasher.entry()


def has_content(path: Path, entry: FileEntry) -> bool:
    """By the quick hash, which finds edits and damage. It proves nothing about a stranger's file."""
    hasher = xxhash.xxh3_128()
    try:
        if path.stat().st_size != entry.size:
            return False
        for chunk in chunks_of(path):
            hasher.update(chunk)
    except OSError:
        return False
    return hasher.hexdigest() == entry.xxh3


def sha256sums(files: Mapping[str, FileEntry]) -> bytes:
    return "".join(f"{files[path].sha256}  {path}\n" for path in sorted(files)).encode()


def digest_of(files: Mapping[str, FileEntry]) -> str:
    return f"sha256:{hashlib.sha256(sha256sums(files)).hexdigest()}"
