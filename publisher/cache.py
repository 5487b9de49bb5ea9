"""Where cached things live, and how they are named."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
import xxhash


def cache_root() -> Path:
    return Path(os.environ.get("PUBLISHER_CACHE") or platformdirs.user_cache_dir("publisher")).expanduser()


def cache_area(name: str) -> Path:
    """The folder for one kind of entry, such as `templates` or `components`."""
    area = cache_root() / name
    area.mkdir(parents=True, exist_ok=True)
    return area


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock file against other processes, and leave none behind."""
    from filelock import FileLock

    with FileLock(path, timeout, thread_local=False):
        try:
            yield
        finally:
            # It goes while it is held, so that a waiter takes a new one. Windows unlinks it on release.
            with suppress(OSError):
                path.unlink()


def is_locked(path: Path) -> bool:
    """Whether a running command is inside `locked(path)`."""
    from filelock import Timeout

    try:
        with locked(path, timeout=0):
            return False
    except Timeout:
        return True


def entry_lock(path: Path) -> AbstractContextManager[None]:
    return locked(cache_area("locks") / f"{key_of(str(path.resolve()))}.lock")


@contextmanager
def write_entry(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file so that other processes see all of it or none.

    It is first written beside `scratch`, by default the path itself. The next writer with that `scratch`
    takes over what a killed one left.
    """
    scratch = scratch or path
    partial = scratch.with_name(f"{scratch.name}.partial")
    with entry_lock(scratch):
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class Staleness:
    """Says whether an entry must be made again.

    With `rebuild` each must, once: variants still share the work.
    """

    def __init__(self, rebuild: bool) -> None:
        self.rebuild = rebuild
        self._remade: set[str] = set()

    def __call__(self, key: str) -> bool:
        is_stale = self.rebuild and key not in self._remade
        self._remade.add(key)
        return is_stale


def key_of(*parts: object) -> str:
    """A name for JSON-like values that does not depend on the order of their keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
