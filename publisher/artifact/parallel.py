"""Work on an artifact's files side by side, in a way that Ctrl-C and a failure stop at once."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import TypeVar

from publisher.artifact.manifest import FileEntry

T = TypeVar("T")
Advance = Callable[[int], None]

_WORKERS = 4
_GRACE_SECONDS = 1.0


def reported(chunks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    for chunk in chunks:
        advance(len(chunk))
        yield chunk


def for_each_file(
    work: Callable[[str, Advance], T], files: Mapping[str, FileEntry], advance: Advance
) -> list[T]:
    """Largest first, since it ends last. A worker stops the next time that it reports progress."""
    paths = iter(sorted(files, key=lambda path: -files[path].size))
    outcomes: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    stopped = threading.Event()

    def advance_or_stop(amount: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(amount)

    def drain() -> None:
        try:
            for path in paths:
                advance_or_stop(0)
                outcomes.put((work(path, advance_or_stop),))
        except BaseException as error:
            outcomes.put(error)

    # Daemons, unlike an executor's threads: one that waits on a stalled socket must not hold up the exit.
    workers = [threading.Thread(target=drain, daemon=True) for _ in range(min(_WORKERS, len(files)))]
    for worker in workers:
        worker.start()
    results: list[T] = []
    try:
        while len(results) < len(files):
            try:
                outcome = outcomes.get(timeout=0.2)  # On Windows, Ctrl-C does not end an endless wait.
            except queue.Empty:
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            results += outcome
        return results
    finally:
        stopped.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            worker.join(deadline - time.monotonic())
