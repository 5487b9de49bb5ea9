"""Keeps small results in the cache, each with a checksum: templates, verdicts, hashes and listings."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import xxhash
from pydantic import BaseModel, ValidationError

from publisher.cache import Staleness, cache_area, cache_root, write_entry

Result = TypeVar("Result", bound=BaseModel)
# One for each area, because the key that a killed command was writing may never be written again.
_SCRATCH = "0" * 32
# Threads would otherwise poll for the scratch file's lock.
_writing = threading.Lock()


def recall(area: str, key: str, kind: type[Result]) -> Result | None:
    """Give the result that is stored under the key, or None if it is absent, damaged or of another kind."""
    path = cache_root() / area / key
    try:
        digest, _, data = path.read_bytes().partition(b"\n")
        # A template with one wrong digit would still build.
        if digest != xxhash.xxh3_128_hexdigest(data).encode():
            return None
        result = kind.model_validate_json(data)
    except (OSError, ValidationError):
        return None
    with suppress(OSError):  # A cache that is read-only still serves.
        os.utime(path)
    return result


def remember(area: str, key: str, result: Result) -> Result:
    """Store the result under the key, all at once, and give it back."""
    data = result.model_dump_json().encode()
    with _writing, write_entry(cache_area(area) / key, cache_area(area) / _SCRATCH) as file:
        file.write(xxhash.xxh3_128_hexdigest(data).encode() + b"\n" + data)
    return result


def memoized(
    area: str, key: str, kind: type[Result], compute: Callable[[], Result], is_stale: Staleness
) -> Result:
    """Give the stored result, or compute and store it if it is absent or stale."""
    return (None if is_stale(key) else recall(area, key, kind)) or remember(area, key, compute())
