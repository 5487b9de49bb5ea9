"""Hashes of local files, remembered for as long as a file is untouched."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import xxhash

from publisher import events
from publisher.artifact.disk import chunks_of
from publisher.cache import cache_area, key_of
from publisher.errors import SourceError

Algorithm = Literal["sha256", "xxh3"]

_WORTH_REMEMBERING = 4 * 2**20


def state_of(status: os.stat_result) -> tuple[int, ...]:
    """It starts with the size. ctime gives away an edit whose mtime was put back."""
    # Windows has no such time, and its `stat` and `fstat` disagree on what stands in for it.
    return status.st_size, status.st_mtime_ns, status.st_ino, 0 if os.name == "nt" else status.st_ctime_ns


def _wait_out_the_tick(status: os.stat_result) -> None:
    """Two writes within one tick of the file system's clock leave the same times. FAT's is two seconds."""
    tick = 0.05 if status.st_mtime_ns % 10**9 else 2
    age = time.time() - max(status.st_mtime, status.st_ctime)
    time.sleep(min(tick, max(0, tick - age)))


def hash_of(path: Path, algorithm: Algorithm, label: str | None = None) -> str:
    status = path.stat()
    hasher = hashlib.sha256() if algorithm == "sha256" else xxhash.xxh3_128()
    if status.st_size < _WORTH_REMEMBERING:
        hasher.update(path.read_bytes())
        return hasher.hexdigest()

    name = key_of(str(path.resolve()), state_of(status), algorithm)
    memo = cache_area("hashes") / name
    with suppress(OSError, UnicodeDecodeError):
        digest, _, seal = memo.read_text(encoding="ascii").partition(" ")
        if seal == key_of(name, digest):
            return digest

    _wait_out_the_tick(status)
    with events.step(f"Hashing {label or path.name}", status.st_size) as advance:
        for chunk in chunks_of(path):
            hasher.update(chunk)
            advance(len(chunk))
    if state_of(path.stat()) != state_of(status):
        raise SourceError(f"{path} is still being written. Run the command again once it is complete.")
    digest = hasher.hexdigest()
    memo.write_text(f"{digest} {key_of(name, digest)}", encoding="ascii")
    return digest
