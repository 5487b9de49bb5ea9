"""Finished components. Their files are used again only while they have their noted hashes."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from publisher.artifact.bundle import Bundle
from publisher.artifact.disk import chunks_of, is_real_file
from publisher.artifact.manifest import FileEntry
from publisher.builder import memos
from publisher.cache import cache_area, entry_lock
from publisher.template import Frozen


class _Index(Frozen):
    files: dict[str, FileEntry]


@dataclass(frozen=True)
class Stored:
    folder: Path
    files: dict[str, FileEntry]


def _is_intact(path: Path, entry: FileEntry) -> bool:
    hasher = xxhash.xxh3_128()
    try:
        if not is_real_file(path) or path.stat().st_size != entry.size:
            return False
        for chunk in chunks_of(path):
            hasher.update(chunk)
    except OSError:
        return False
    return hasher.hexdigest() == entry.xxh3


@dataclass(frozen=True)
class Store:
    """Components are written below `root`. Those of the artifact in `previous` are never removed."""

    root: Path
    previous: Path | None = None

    @classmethod
    def in_cache(cls) -> Self:
        return cls(cache_area("components"))

    def stored(
        self, component: str, key: str, write: Callable[[Path], dict[str, FileEntry]], *, rebuild: bool
    ) -> Stored:
        """The files for `key`, made by `write` in an empty folder unless they are there and whole."""
        folder = self.root / key
        with entry_lock(folder):
            if index := None if rebuild else memos.recall("hashes", key, _Index):
                for place in (folder, *([self.previous / component] if self.previous else [])):
                    if all(_is_intact(place / name, entry) for name, entry in index.files.items()):
                        os.utime(place)
                        return Stored(place, index.files)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                return Stored(folder, memos.remember("hashes", key, _Index(files=write(folder))).files)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise

    def remove(self, folder: Path) -> None:
        if folder.parent == self.root:
            with entry_lock(folder):
                shutil.rmtree(folder, ignore_errors=True)


def discard(bundle: Bundle) -> None:
    """Free the disk space of a bundle that has been published."""
    for folder in {content.parent for content in bundle.contents.values() if isinstance(content, Path)}:
        Store.in_cache().remove(folder)
