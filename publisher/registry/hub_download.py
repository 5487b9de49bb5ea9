"""One file from the Hub as a stream: resumed after a fault, and over several connections if one is slow.

The client's own download cannot resume after a kill or hash on the way, and may serve stale files.
"""

import functools
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from http import HTTPStatus

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from publisher.artifact.disk import CHUNK_SIZE
from publisher.artifact.parallel import Workers, results_of, stop_if_asked
from publisher.network import timeout
from publisher.registry.hub_calls import wait_or_raise

# For each file, this many parts are on their way or waiting in memory for their turn.
CONNECTIONS = 8
PART_SIZE = 4 * 2**20
# In bytes a second, after a trial of so many seconds. A faster connection is left to itself, since parts
# would only cost processor time and memory.
FAST, TRIAL_SECONDS = 100e6, 0.5
_ATTEMPTS_IN_PARTS = 3


def download(url: str, offset: int, action: str) -> Generator[bytes, None, None]:
    failures = 0
    for attempt in itertools.count():
        try:
            # A server may fail every part, or allow few connections. One then does it all.
            for chunk in _from_offset(url, offset, in_parts=attempt < _ATTEMPTS_IN_PARTS):
                offset, failures = offset + len(chunk), 0 if chunk else failures
                yield chunk
            return
        except Exception as error:
            failures += 1
            wait_or_raise(action, error, failures)


def _from_offset(url: str, offset: int, *, in_parts: bool) -> Iterator[bytes]:
    headers = build_hf_headers() | {"Accept-Encoding": "identity", constants.X_HF_DOWNLOAD_COUNTER: "1"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with get_session().stream(
        "GET", url, headers=headers, timeout=timeout(), follow_redirects=True
    ) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        hf_raise_for_status(response)
        position = offset if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        length = response.headers.get("Content-Length", "")
        end = position + (int(length) if length.isdecimal() else 0)
        in_parts &= position == offset and response.headers.get("Accept-Ranges") == "bytes"
        began = time.monotonic()
        for chunk in _gathered(response.iter_bytes()):
            yield chunk[max(0, offset - position) :]
            position += len(chunk)
            seconds = time.monotonic() - began
            is_slow = seconds >= TRIAL_SECONDS and position - offset < FAST * seconds
            if in_parts and is_slow and end - position > 2 * PART_SIZE:
                break
        else:
            return
    # Where the Hub sent us, so that the parts do not count against its limit on requests.
    yield from _in_parts(response.request, position, end)


def _in_parts(request: httpx2.Request, start: int, end: int) -> Iterator[bytes]:
    def fetch(first: int) -> list[bytes]:
        last = min(first + PART_SIZE, end) - 1
        headers = {**request.headers, "range": f"bytes={first}-{last}"}
        with get_session().stream("GET", request.url, headers=headers, timeout=timeout()) as response:
            if response.status_code != HTTPStatus.FORBIDDEN:
                hf_raise_for_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {first}-{last}/"):
                # A signed address expires, and the next attempt asks for a new one.
                raise httpx2.RemoteProtocolError(f"a part was answered with {response.status_code}")
            return list(_gathered(response.iter_bytes()))

    with Workers(CONNECTIONS) as workers:
        parts = (workers.submit(functools.partial(fetch, first)) for first in range(start, end, PART_SIZE))
        running = deque(itertools.islice(parts, CONNECTIONS))
        while running:
            (chunks,) = results_of([running.popleft()])
            running.extend(itertools.islice(parts, 1))
            yield from chunks


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Whole chunks from a socket's small pieces, with fewer copies than `iter_bytes(size)` makes."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= CHUNK_SIZE:
            stop_if_asked()
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)
