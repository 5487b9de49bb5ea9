"""Hashes of local files, remembered for as long as a file is untouched."""

import hashlib
import os
import time
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel

from publisher import events, memos
from publisher.artifact.disk import chunks_of
from publisher.cache import key_of
from publisher.errors import SourceError

Algorithm = Literal["sha256", "xxh3"]

_WORTH_REMEMBERING = 4 * 2**20


class _FileHash(BaseModel):
    digest: str


def state_of(status: os.stat_result) -> tuple[int, ...]:
    """Give the facts that an edit changes, the size first. ctime shows an edit whose mtime was put back."""
    # Windows has no such time, and its `stat` and `fstat` disagree on what stands in for it.
    return status.st_size, status.st_mtime_ns, status.st_ino, 0 if os.name == "nt" else status.st_ctime_ns


def _wait_out_the_tick(status: os.stat_result) -> None:
    """Sleep until a further write would get a later time. A tick of FAT's clock is two seconds."""
    tick = 0.05 if status.st_mtime_ns % 10**9 else 2
    age = time.time() - max(status.st_mtime, status.st_ctime)
    time.sleep(min(tick, max(0, tick - age)))


def hash_of(path: Path, algorithm: Algorithm, label: str | None = None) -> str:
    """Hash a file, or recall the hash of a large one that is untouched. `label` names it in the progress."""
    status = path.stat()
    hasher = hashlib.sha256() if algorithm == "sha256" else xxhash.xxh3_128()
    if status.st_size < _WORTH_REMEMBERING:
        hasher.update(path.read_bytes())
        return hasher.hexdigest()

    key = key_of(str(path.resolve()), state_of(status), algorithm)
    if known := memos.recall("hashes", key, _FileHash):
        return known.digest

    _wait_out_the_tick(status)
    with events.step(f"Hashing {label or path.name}", status.st_size) as advance:
        for chunk in chunks_of(path):
            hasher.update(chunk)
            advance(len(chunk))
    if state_of(path.stat()) != state_of(status):
        raise SourceError(f"{path} is still being written. Run the command again once it is complete.")
    return memos.remember("hashes", key, _FileHash(digest=hasher.hexdigest())).digest
