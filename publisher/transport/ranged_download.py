"""Downloads one file as a stream that resumes after a fault, over several connections if one is slow."""

import functools
import itertools
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus

import httpx2

from publisher.artifact.parallel import Workers, results_of, stop_if_asked
from publisher.transport.retries import Retries, timeout

# For each file, this many parts are on their way or waiting in memory for their turn.
CONNECTIONS = 8
PART_SIZE = 4 * 2**20
# In bytes a second, after a trial of so many seconds. A faster connection is left to itself, since parts
# would only cost processor time and memory.
FAST, TRIAL_SECONDS = 100e6, 0.5
_ATTEMPTS_IN_PARTS = 3


@dataclass
class RangedDownload:
    """A file at a URL, and how to ask for it.

    `client` and `headers` are called for each attempt, so that a closed session or an expired token is
    renewed. `allows_parts` permits several connections. Bytes are gathered until there are `chunk_size`,
    which is faster to hash and loses that many at a fault. `size` is the file's, once a server has said it.
    """

    url: str
    client: Callable[[], httpx2.Client]
    retries: Retries
    headers: Callable[[], dict[str, str]] = dict
    raise_for_status: Callable[[httpx2.Response], object] = httpx2.Response.raise_for_status
    allows_parts: bool = False
    chunk_size: int = 0
    size: int | None = field(default=None, init=False)

    def chunks(self, offset: int) -> Generator[bytes, None, None]:
        """Yield the file's bytes from `offset` on. A chunk may be empty. Progress renews the attempts."""
        failures = 0
        for attempt in itertools.count():
            # A server may fail every part, or allow few connections. One then does it all.
            in_parts = self.allows_parts and attempt < _ATTEMPTS_IN_PARTS
            try:
                for chunk in self._attempt(offset, in_parts=in_parts):
                    offset, failures = offset + len(chunk), 0 if chunk else failures
                    yield chunk
                return
            except Exception as error:
                failures += 1
                self.retries.pause_or_raise(error, failures)

    def _attempt(self, offset: int, *, in_parts: bool) -> Iterator[bytes]:
        headers = self.headers() | {"Accept-Encoding": "identity"}
        if offset:
            headers["Range"] = f"bytes={offset}-"
        with self.client().stream(
            "GET", self.url, headers=headers, timeout=timeout(), follow_redirects=True
        ) as response:
            if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return
            self.raise_for_status(response)
            position, self.size = _extent_of(response, offset)
            in_parts &= position == offset and response.headers.get("Accept-Ranges") == "bytes"
            end, began = self.size or 0, time.monotonic()
            for chunk in _gathered(response.iter_bytes(), self.chunk_size):
                # A server that ignores ranges sends again what we have.
                yield chunk[max(0, offset - position) :]
                position += len(chunk)
                seconds = time.monotonic() - began
                is_slow = seconds >= TRIAL_SECONDS and position - offset < FAST * seconds
                if in_parts and is_slow and end - position > 2 * PART_SIZE:
                    break
            else:
                return
        # Where the redirects led, so that the parts do not count against the Hub's limit on requests.
        yield from self._parts(response.request, position, end)

    def _parts(self, request: httpx2.Request, start: int, end: int) -> Iterator[bytes]:
        def fetch(first: int) -> list[bytes]:
            last = min(first + PART_SIZE, end) - 1
            headers = {**request.headers, "range": f"bytes={first}-{last}"}
            with self.client().stream("GET", request.url, headers=headers, timeout=timeout()) as response:
                if response.status_code != HTTPStatus.FORBIDDEN:
                    self.raise_for_status(response)
                if not response.headers.get("Content-Range", "").startswith(f"bytes {first}-{last}/"):
                    # A signed address expires, and the next attempt asks for a new one.
                    raise httpx2.RemoteProtocolError(f"a part was answered with {response.status_code}")
                return list(_gathered(response.iter_bytes(), self.chunk_size))

        with Workers(CONNECTIONS) as workers:
            starts = range(start, end, PART_SIZE)
            parts = (workers.submit(functools.partial(fetch, first)) for first in starts)
            running = deque(itertools.islice(parts, CONNECTIONS))
            while running:
                (chunks,) = results_of([running.popleft()])
                running.extend(itertools.islice(parts, 1))
                yield from chunks


def _extent_of(response: httpx2.Response, offset: int) -> tuple[int, int | None]:
    """Give the positions in the file at which the body starts and, if the server says, ends."""
    stated = re.match(r"bytes ([0-9]{1,18})-", response.headers.get("Content-Range", ""))
    assumed = offset if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
    start = int(stated[1]) if stated else assumed
    if start > offset:
        raise httpx2.RemoteProtocolError(f"the answer starts at byte {start}, not {offset}")
    length = response.headers.get("Content-Length", "")
    return start, start + int(length) if re.fullmatch(r"[0-9]{1,18}", length) else None


def _gathered(pieces: Iterable[bytes], chunk_size: int) -> Iterator[bytes]:
    """Join a socket's small pieces into whole chunks, with fewer copies than `iter_bytes(size)` makes."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= chunk_size:
            stop_if_asked()
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)
