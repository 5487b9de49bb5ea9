"""Where cached things live, and how they are named."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import platformdirs
import xxhash

if TYPE_CHECKING:
    from filelock import BaseFileLock


def cache_root() -> Path:
    return Path(os.environ.get("PUBLISHER_CACHE") or platformdirs.user_cache_dir("publisher")).expanduser()


def cache_area(name: str) -> Path:
    """The folder for one kind of entry, such as `templates` or `components`."""
    area = cache_root() / name
    area.mkdir(parents=True, exist_ok=True)
    return area


def entry_lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(cache_area("locks") / f"{key_of(str(path))}.lock")


@contextmanager
def write_entry(path: Path) -> Iterator[BinaryIO]:
    """Other processes see the whole file or none. The next writer takes over what a killed one left."""
    partial = path.with_name(f"{path.name}.partial")
    with entry_lock(path):
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def key_of(*parts: object) -> str:
    """A name for JSON-like values that does not depend on the order of their keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
