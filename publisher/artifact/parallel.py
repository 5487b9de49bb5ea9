"""Work on other threads, in a way that Ctrl-C and a failure stop at once."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from functools import partial
from typing import Any, Self, TypeVar

from publisher.artifact.manifest import FileEntry

T = TypeVar("T")
U = TypeVar("U")
Advance = Callable[[int], None]

_GRACE_SECONDS = 1.0
_worker = threading.local()


def stop_if_asked() -> None:
    """Ends a worker's task once its `Workers` block has been left. Does nothing on other threads."""
    if (stopped := getattr(_worker, "stopped", None)) and stopped.is_set():
        raise CancelledError


class Workers:
    """Daemon threads, unlike an executor's: one that waits on a stalled socket must not hold up the exit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        for _thread in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def _serve(self) -> None:
        _worker.stopped = self._stopped
        for future, task in iter(self._tasks.get, None):
            try:
                stop_if_asked()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


def results_of(futures: Sequence[Future[T]]) -> list[T]:
    """In order. The first failure is raised as soon as it happens."""
    pending = set(futures)
    while pending:
        # On Windows, Ctrl-C does not end an endless wait.
        done, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
    return [future.result() for future in futures]


def map_in_threads(work: Callable[[T], U], items: Iterable[T], count: int) -> list[U]:
    with Workers(count) as workers:
        return results_of([workers.submit(partial(work, item)) for item in items])


def for_each_file(work: Callable[[str], T], files: Mapping[str, FileEntry]) -> list[T]:
    """Largest first, since it ends last."""
    return map_in_threads(work, sorted(files, key=lambda path: -files[path].size), 4)


def reported(chunks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    for chunk in chunks:
        stop_if_asked()
        advance(len(chunk))
        yield chunk
