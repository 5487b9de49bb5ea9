"""Tells publisher's cache entries from other files, and keeps them under the cache's size limit.

PUBLISHER_CACHE may name a folder that holds other things too, so an entry must have both the name and the
content that publisher gives it.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from publisher.cache import cache_root, entry_lock
from publisher.cache_leases import is_held
from publisher.errors import PublisherError

DEFAULT_LIMIT = "30GB"
# File managers leave these in any folder that they show.
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}

_KEY, _SHA256 = "[0-9a-f]{32}", "[0-9a-f]{64}"
_MEMO = rf"{_KEY}\n\{{"
_MEMO_NAME = rf"{_KEY}(\.partial)?"
# What version 0.1.0 wrote in place of memos. It is no longer read, and must still be cleaned.
_OLD_HASH, _OLD_LISTING = rf"({_KEY}){{1,2}} {_KEY}\Z", rf'\["{_KEY}", \{{'
# For each area: the name of an entry, and how the file starts.
_FILES = {
    "cards": (_MEMO_NAME, rf"{_MEMO}|\Z"),
    "hashes": (_MEMO_NAME, f"{_MEMO}|{_OLD_HASH}"),
    "listings": (_MEMO_NAME, f"{_MEMO}|{_OLD_LISTING}"),
    "references": (rf"{_KEY}(\.npz)?(\.partial)?", rf"{_MEMO}|PK\x03\x04.{{26}}i\w+\.npy"),
    "templates": (_MEMO_NAME, _MEMO),
    "pulls": (rf"{_KEY}\.(json(\.partial)?|{_KEY})", r'\{"folder":'),
}
# For each area: the name of an entry, and the path of any file in that folder.
_FOLDERS = {
    "archives": (f"{_KEY}|{_SHA256}", rf"{_KEY}(-{_KEY}|\.[0-9]+(\.partial)?)"),
    "components": (
        rf"{_KEY}(\.partial)?",
        r"(controlled_denoiser\.)?(model\.onnx|openvino_model\.(xml|bin))|weights(-[0-9]+-of-[0-9]+)?\.pb",
    ),
    "copies": (_KEY, f"{_SHA256}/.+"),
    "downloads": (_SHA256, "download|partial|lock"),
    "engines": (_KEY, "whole|compiled/.+"),
}
# What can be made or fetched again. The rest is what `pull --offline` relies on.
REBUILDABLE = tuple(sorted({*_FILES, *_FOLDERS} - {"pulls"}))


@dataclass(frozen=True)
class Entry:
    """`used` is the time of its last use."""

    path: Path
    size: int
    used: float


def sizes_in(folder: Path) -> dict[str, int]:
    """Each file below the folder, by its relative path."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {file.relative_to(folder).as_posix(): file.lstat().st_size for file in files}


def _size_if_ours(area: str, path: Path) -> int | None:
    name, content = _FILES.get(area) or _FOLDERS[area]
    if not re.fullmatch(name, path.name) or path.is_symlink() or path.is_dir() != (area in _FOLDERS):
        return None
    if area in _FOLDERS:
        sizes = sizes_in(path)
        is_ours = all(re.fullmatch(content, file) or file in LITTER for file in sizes)
        return sum(sizes.values()) if is_ours else None
    with path.open(encoding="latin-1", newline="") as file:
        start = file.read(128)
    is_ours = bool(re.match(content, start, re.DOTALL)) or (not start and path.suffix == ".partial")
    return path.stat().st_size if is_ours else None


def entries_in(area: str) -> Iterator[Entry]:
    for path in sorted((cache_root() / area).glob("*")):
        # Another command may remove an entry at any moment.
        with suppress(OSError):
            if (size := _size_if_ours(area, path)) is not None:
                yield Entry(path, size, path.stat().st_mtime)


def remove_entry(path: Path) -> bool:
    """Delete it unless a running command uses it. Gives whether it is gone."""
    # A writer has the entry's lock for minutes, so the first look does without it.
    if is_held(path):
        return False
    with entry_lock(path.with_name(path.name.removesuffix(".partial"))):
        if is_held(path):
            return False
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return True


def size_limit() -> int:
    given = os.environ.get("PUBLISHER_CACHE_SIZE") or DEFAULT_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(given)
    except ValueError:
        raise PublisherError(f"PUBLISHER_CACHE_SIZE must be a size such as 30GB, not {given!r}.") from None


def trim() -> None:
    """Delete the entries that were used longest ago, until the rest fit the size limit."""
    entries = [entry for area in REBUILDABLE for entry in entries_in(area)]
    surplus = sum(entry.size for entry in entries) - size_limit()
    for entry in sorted(entries, key=lambda entry: entry.used):
        # Windows refuses to delete a file that is open, and a build must not fail for that.
        with suppress(OSError):
            if surplus > 0 and entry.size and remove_entry(entry.path):
                surplus -= entry.size
