"""Files on disk: reading in pieces, cloning, listing, and knowing beforehand that there is room."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from publisher.errors import PublisherError
from publisher.units import format_size

# Small enough to stay in the CPU's cache between reading, hashing and writing.
CHUNK_SIZE = 2**20
_EAGER_BYTES = 2**25
# Linux's request for a reflink, which Python names only from 3.12 on.
_FICLONE = 0x40049409


def chunks_of(path: Path, offset: int = 0) -> Generator[bytes, None, None]:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while chunk := file.read(CHUNK_SIZE):
            yield chunk


def written_to(chunks: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    """The same chunks, each written to the file as it goes by."""
    for chunk in chunks:
        file.write(chunk)
        yield chunk


class EagerWriter(io.BufferedWriter):
    """A new file that goes to the disk while it is written, so that a final `fsync` has little to do."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._sent = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        if sys.platform == "linux" and self.tell() - self._sent >= _EAGER_BYTES:
            # This starts the writing, and frees the pages that are written already for the next ones.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._sent = self.tell()
        return count


def try_reflink(source: Path, target: Path) -> bool:
    """Make `target` a file of its own that shares the source's blocks, and tell whether that worked.

    Btrfs, XFS and ZFS can, in no time and with no space. Elsewhere the target is left empty or untouched.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with source.open("rb") as original, target.open("wb") as clone:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
    except OSError:
        return False
    return True


def files_in(folder: Path) -> set[str]:
    """Relative paths of all but the folders. A link to a folder is listed and not followed."""
    found: set[str] = set()
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found.update(Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links))
    return found


def is_real_file(path: Path) -> bool:
    """onnx refuses external data behind a link of either kind."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


def require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise PublisherError(
            f"Not enough disk space in {folder}: {format_size(size)} needed, {format_size(free)} free. "
            "Make room (`publisher clean cache` empties the cache) or choose another folder."
        )


@contextmanager
def written_out(files: Mapping[str, object]) -> Iterator[Path]:
    """A temporary folder with those of the files that are held as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        for path, content in files.items():
            if isinstance(content, bytes):
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(content)
        yield Path(folder)
