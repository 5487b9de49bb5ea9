"""Leases: how a running command keeps other commands from deleting the cache entries that it uses."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from publisher.cache import cache_area, cache_root, entry_lock, is_locked, key_of, locked

_collecting: list["Lease"] = []


class Lease:
    """A list of entries, which counts for as long as its lock is held. A killed process drops the lock."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._list: Path | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._cleanup.close()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Take each entry that `hold` is called with meanwhile."""
        if self._list is None:
            self._cleanup.enter_context(locked(cache_area("locks") / f"{self.name}.lock"))
            self._list = cache_area("locks") / f"{self.name}.lease"
            self._cleanup.callback(self._list.unlink, missing_ok=True)
        _collecting.append(self)
        try:
            yield
        finally:
            _collecting.remove(self)

    def add(self, entry: Path) -> None:
        assert self._list is not None
        with self._list.open("a", encoding="ascii") as file:
            file.write(f"{_name_of(entry)}\n")


def _name_of(entry: Path) -> str:
    """The same however the cache's own path is spelled."""
    return key_of(entry.parent.name, entry.name.removesuffix(".partial"))


def hold(entry: Path) -> None:
    """Keep the entry, whether or not it exists yet, until the leases that are collecting have ended."""
    if not _collecting:
        return
    # A removal has this lock from its last look at the leases until the entry is gone.
    with entry_lock(entry):
        for lease in tuple(_collecting):
            lease.add(entry)


def is_held(entry: Path, *, by_others: bool = False) -> bool:
    """`by_others` overlooks the leases that are collecting now."""
    own = {lease.name for lease in _collecting} if by_others else set()
    for file in (cache_root() / "locks").glob("[0-9a-f]" * 32 + ".lease"):
        with suppress(FileNotFoundError):
            if file.stem not in own and _name_of(entry) in file.read_text("ascii"):
                if is_locked(file.with_suffix(".lock")):
                    return True
                file.unlink()
    return False
