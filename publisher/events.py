"""Progress as events. The library never prints; a caller listens with `listening`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Step:
    """A piece of work. `total` is its size in bytes, or a count, where it has one."""

    label: str
    total: int | None = None


@dataclass(frozen=True)
class Started:
    step: Step


@dataclass(frozen=True)
class Advanced:
    step: Step
    amount: int


@dataclass(frozen=True)
class Finished:
    step: Step
    succeeded: bool


@dataclass(frozen=True)
class Notice:
    """Something that the user should know and that is no failure."""

    text: str


Event = Started | Advanced | Finished | Notice
Listener = Callable[[Event], None]

# Process-wide rather than a context variable, because worker threads report too.
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send every event to `listener`, which may be called from several threads."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _emit(event: Event) -> None:
    for listener in tuple(_listeners):
        listener(event)


def notice(text: str) -> None:
    _emit(Notice(text))


@contextmanager
def step(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Report a step; the yielded function reports how much more is done."""
    current = Step(label, total)
    _emit(Started(current))
    succeeded = False
    try:
        yield lambda amount: _emit(Advanced(current, amount))
        succeeded = True
    finally:
        _emit(Finished(current, succeeded))
