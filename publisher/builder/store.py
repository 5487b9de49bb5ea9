"""The cache of finished components. An entry is used only while its files have their noted hashes."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import xxhash
from pydantic import TypeAdapter, ValidationError

from publisher.artifact.bundle import Bundle
from publisher.artifact.disk import chunks_of
from publisher.artifact.manifest import FileEntry
from publisher.cache import cache_area, entry_lock, write_entry

_INDEX = "index.json"
_Index = TypeAdapter(dict[str, FileEntry])


@dataclass(frozen=True)
class Stored:
    folder: Path
    files: dict[str, FileEntry]


def _is_intact(path: Path, entry: FileEntry) -> bool:
    hasher = xxhash.xxh3_128()
    for chunk in chunks_of(path):
        hasher.update(chunk)
    return hasher.hexdigest() == entry.xxh3


def _intact_files(folder: Path) -> dict[str, FileEntry] | None:
    try:
        files = _Index.validate_json((folder / _INDEX).read_bytes())
        return (
            files
            if all(_is_intact(folder / name, entry) for name, entry in files.items()) and files
            else None
        )
    except (OSError, ValidationError):
        return None


def stored(key: str, write: Callable[[Path], dict[str, FileEntry]], *, rebuild: bool = False) -> Stored:
    """The entry for `key`, made by `write` in an empty folder unless it is there and whole."""
    folder = cache_area("components") / key
    with entry_lock(folder):
        if not rebuild and (files := _intact_files(folder)):
            os.utime(folder)
            return Stored(folder, files)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        try:
            files = write(folder)
            with write_entry(folder / _INDEX) as index:
                index.write(_Index.dump_json(files))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return Stored(folder, files)


def remove(folder: Path) -> None:
    with entry_lock(folder):
        shutil.rmtree(folder, ignore_errors=True)


def discard(bundle: Bundle) -> None:
    """Free the disk space of a bundle that has been published."""
    for folder in {content.parent for content in bundle.contents.values() if isinstance(content, Path)}:
        if folder.parent == cache_area("components"):
            remove(folder)
