"""Small results kept in the cache: templates, and the verdicts of checks."""

import os
from collections.abc import Callable
from typing import TypeVar

import xxhash
from pydantic import BaseModel

from publisher.cache import Staleness, cache_area, write_entry

Result = TypeVar("Result", bound=BaseModel)


def recall(area: str, key: str, kind: type[Result]) -> Result | None:
    """None for a damaged entry too: a template with one wrong digit would still build."""
    path = cache_area(area) / key
    try:
        digest, _, data = path.read_bytes().partition(b"\n")
        os.utime(path)
    except OSError:
        return None
    return kind.model_validate_json(data) if digest == xxhash.xxh3_128_hexdigest(data).encode() else None


def remember(area: str, key: str, result: Result) -> Result:
    data = result.model_dump_json().encode()
    with write_entry(cache_area(area) / key) as file:
        file.write(xxhash.xxh3_128_hexdigest(data).encode() + b"\n" + data)
    return result


def memoized(
    area: str, key: str, kind: type[Result], compute: Callable[[], Result], is_stale: Staleness
) -> Result:
    return (None if is_stale(key) else recall(area, key, kind)) or remember(area, key, compute())
