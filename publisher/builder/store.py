"""Finished components. Their files are used again only while they have their noted hashes."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from publisher import memos
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import has_content
from publisher.artifact.disk import is_real_file
from publisher.artifact.manifest import FileEntry
from publisher.cache import cache_area, entry_lock
from publisher.cache_entries import remove_entry, trim
from publisher.cache_leases import hold, is_held
from publisher.template import Frozen


class _Index(Frozen):
    files: dict[str, FileEntry]


@dataclass(frozen=True)
class ComponentFiles:
    folder: Path
    files: dict[str, FileEntry]


@dataclass(frozen=True)
class ComponentStore:
    """Components are written below `root`. Those of the artifact in `previous` are never removed."""

    root: Path
    previous: Path | None = None

    @classmethod
    def in_cache(cls) -> Self:
        return cls(cache_area("components"))

    def stored(
        self, component: str, key: str, write: Callable[[Path], dict[str, FileEntry]], *, rebuild: bool
    ) -> ComponentFiles:
        """The files for `key`, made by `write` in an empty folder unless they are there and whole."""
        folder, partial = self.root / key, self.root / f"{key}.partial"
        hold(folder)
        with entry_lock(folder):
            shutil.rmtree(partial, ignore_errors=True)  # A killed run's.
            if index := None if rebuild else memos.recall("hashes", key, _Index):
                for place in (folder, *([self.previous / component] if self.previous else [])):
                    files = {place / name: entry for name, entry in index.files.items()}
                    if all(is_real_file(file) and has_content(file, files[file]) for file in files):
                        os.utime(place)
                        return ComponentFiles(place, index.files)
            # Files that another command is reading are replaced one by one, and so are never absent.
            if not is_held(folder, by_others=True):
                shutil.rmtree(folder, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                written = write(partial)
                folder.mkdir(exist_ok=True)
                for name in written:
                    (partial / name).replace(folder / name)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return ComponentFiles(folder, memos.remember("hashes", key, _Index(files=written)).files)

    def remove(self, folder: Path) -> None:
        if folder.parent == self.root:
            with entry_lock(folder):
                if not is_held(folder, by_others=True):
                    shutil.rmtree(folder, ignore_errors=True)


def finish(bundle: Bundle, *, free_disk: bool) -> None:
    """Let the cache drop the files of a bundle that has had its turn. `free_disk` deletes them now."""
    bundle.lease.end()
    folders = {content.parent for content in bundle.contents.values() if isinstance(content, Path)}
    for folder in folders if free_disk else ():
        if folder.parent == ComponentStore.in_cache().root:
            remove_entry(folder)
        elif folder.is_relative_to(fetched := cache_area("copies")):
            remove_entry(fetched / folder.relative_to(fetched).parts[0])
    trim()
