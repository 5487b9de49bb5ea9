"""Work on an artifact's files side by side, in a way that Ctrl-C and a failure stop at once."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import TypeVar

from publisher.artifact.manifest import FileEntry

T = TypeVar("T")
Advance = Callable[[int], None]

_WORKERS = 4


def for_each_file(
    work: Callable[[str, Advance], T], files: Mapping[str, FileEntry], advance: Advance
) -> list[T]:
    """Largest first, since it ends last. A worker stops the next time that it reports progress."""
    stopped = threading.Event()

    def advance_or_stop(amount: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(amount)

    pool = ThreadPoolExecutor(_WORKERS)
    try:
        order = sorted(files, key=lambda path: -files[path].size)
        return [
            done.result() for done in as_completed([pool.submit(work, p, advance_or_stop) for p in order])
        ]
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
