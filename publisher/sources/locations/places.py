"""A file or folder, wherever it is kept. Nothing is downloaded before `fetch`."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from publisher.errors import SourceError
from publisher.sources.locations.hashes import hash_of
from publisher.units import format_size

MAX_TEXT_SIZE = 32 * 10**6
MAX_JSON_DEPTH = 32


class Storage(ABC):
    """Files by POSIX path. The path of the root is `.`."""

    @abstractmethod
    def label(self, path: PurePosixPath) -> str:
        """For messages: free of credentials."""

    @abstractmethod
    def is_file(self, path: PurePosixPath) -> bool: ...

    @abstractmethod
    def names_in(self, folder: PurePosixPath) -> Collection[str]:
        """The files and folders directly inside; none if it is no folder."""

    @abstractmethod
    def fetch(self, path: PurePosixPath) -> Path: ...

    @abstractmethod
    def fingerprint(self, path: PurePosixPath) -> str:
        """Changes whenever the file's content could."""

    @property
    def name(self) -> str:
        """The last part of the root's own name, such as a folder's or a repository's."""
        return self.label(PurePosixPath()).replace("\\", "/").rstrip("/").rpartition("/")[2]

    def sha256(self, path: PurePosixPath) -> str:
        return hash_of(self.fetch(path), "sha256")

    def size(self, path: PurePosixPath) -> int:
        """In bytes, with no download. 0 where that cannot be known."""
        return self.fetch(path).stat().st_size

    def is_at_hand(self, path: PurePosixPath) -> bool:
        """Whether `fetch` needs no download."""
        return True

    def around(self) -> Place | None:
        """The folder that the root lies in, if that can be read."""
        return None

    def link_target(self, path: PurePosixPath) -> Place | None:
        """What the file is a symbolic link to, if it is one."""
        return None


@dataclass(frozen=True)
class Place:
    store: Storage
    path: PurePosixPath = PurePosixPath()  # noqa: RUF009

    def __str__(self) -> str:
        return self.store.label(self.path)

    def __truediv__(self, name: str) -> Place:
        return Place(self.store, self.path / name)

    @property
    def parent(self) -> Place:
        return Place(self.store, self.path.parent)

    @property
    def name(self) -> str:
        return self.path.name or self.store.name

    def enclosing(self) -> Iterator[Place]:
        """The folders that it lies in, the nearest first. Unlike `parent`, this leaves a local root."""
        if around := self.parent if self.path.parts else self.store.around():
            yield around
            yield from around.enclosing()

    def is_file(self) -> bool:
        return self.store.is_file(self.path)

    def aliases(self) -> list[Place]:
        """The file under each name that leads to it: this one, then those that its links point to."""
        target = self.store.link_target(self.path)
        return [self, *(target.aliases() if target else ())]

    def children(self) -> list[Place]:
        # macOS leaves a `._NAME` beside each file on foreign disks and in archives.
        return [self / name for name in sorted(self.store.names_in(self.path)) if not name.startswith(".")]

    def fetch(self) -> Path:
        if not self.is_file():
            raise SourceError(f"{self} is missing.")
        return self.store.fetch(self.path)

    def fingerprint(self) -> str:
        return self.store.fingerprint(self.path)

    def sha256(self) -> str:
        return self.store.sha256(self.path)

    def size(self) -> int:
        return self.store.size(self.path)

    def is_at_hand(self) -> bool:
        return self.store.is_at_hand(self.path)

    def read_bytes(self) -> bytes:
        file = self.fetch()
        if file.stat().st_size > MAX_TEXT_SIZE:
            raise SourceError(f"{self} is past the limit of {format_size(MAX_TEXT_SIZE)} for a text file.")
        return file.read_bytes()

    def read_json(self) -> dict[str, Any]:
        return parse_json(self.read_bytes(), str(self))


def parse_json(text: bytes | str, label: str) -> dict[str, Any]:
    too_deep = SourceError(f"{label} is nested past the limit of {MAX_JSON_DEPTH} levels.")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise SourceError(f"{label} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise SourceError(f"{label} must hold a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        inside = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in inside if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return document


@contextmanager
def reporting_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.") from error


@dataclass(frozen=True)
class Folder(Storage):
    root: Path

    def label(self, path: PurePosixPath) -> str:
        return str(self.root / path)

    def is_file(self, path: PurePosixPath) -> bool:
        return (self.root / path).is_file()

    def names_in(self, folder: PurePosixPath) -> Collection[str]:
        directory = self.root / folder
        return [child.name for child in directory.iterdir()] if directory.is_dir() else []

    def fetch(self, path: PurePosixPath) -> Path:
        return self.root / path

    def fingerprint(self, path: PurePosixPath) -> str:
        return hash_of(self.root / path, "xxh3")

    def around(self) -> Place | None:
        root = Path(os.path.abspath(self.root))  # noqa: PTH100 - resolving would follow links.
        return Place(Folder(root.parent)) if root.name else None

    def link_target(self, path: PurePosixPath) -> Place | None:
        file = self.root / path
        return local_place(file.parent / file.readlink()) if file.is_symlink() and file.is_file() else None


@dataclass(frozen=True)
class FolderOfFile(Folder):
    """The folder of a file that was named on its own, and whose SHA-256 is needed anyway."""

    def fingerprint(self, path: PurePosixPath) -> str:
        return self.sha256(path)


class Listing(Storage):
    """A store whose file paths are all known beforehand."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._folders: dict[PurePosixPath, set[str]] = {}
        for path in map(PurePosixPath, paths):
            for entry in (path, *path.parents[:-1]):
                self._folders.setdefault(entry.parent, set()).add(entry.name)

    def is_file(self, path: PurePosixPath) -> bool:
        return str(path) in self._paths

    def names_in(self, folder: PurePosixPath) -> Collection[str]:
        return self._folders.get(folder, ())


def local_place(path: Path) -> Place:
    if path.is_dir():
        return Place(Folder(path))
    if path.is_file():
        return Place(FolderOfFile(path.parent)) / path.name
    raise SourceError(f"There is no file or folder at {path}.")
