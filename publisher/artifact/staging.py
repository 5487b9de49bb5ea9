"""Replacing a folder all at once: it is assembled beside its place and renamed into it."""

import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from publisher.cache import locked
from publisher.cache_entries import LITTER
from publisher.errors import PublisherError

_STAGED = re.compile(r"[0-9a-f]{32}|build|retired")


@dataclass(frozen=True)
class Staging:
    """`folder` may hold what an interrupted run with the same key left, unverified."""

    destination: Path
    folder: Path
    retired: Path

    def place(self, path: str) -> Path:
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    @property
    def workshop(self) -> Path:
        """For files that are not in their place yet. It must be gone before `hand_over`."""
        return self.folder / ".workshop"

    @property
    def previous(self) -> Path:
        """The folder being replaced, even where a kill between the two renames has moved it aside."""
        return self.destination if self.destination.exists() else self.retired

    def hand_over(self, keep: Collection[str] = ()) -> None:
        """Swap the folders, moving the files named in `keep` from the previous one."""
        targets = {path: self.place(path) for path in keep}
        if self.destination.exists():
            _remove(self.retired)
            self.destination.rename(self.retired)
        try:
            for path, target in targets.items():
                (self.retired / path).replace(target)
            self.folder.rename(self.destination)
        except BaseException:
            if self.retired.exists() and not self.destination.exists():
                for path, target in targets.items():
                    if not (self.retired / path).exists():
                        target.replace(self.retired / path)
                self.retired.rename(self.destination)
            raise
        for new in (self.destination, *self.destination.rglob("*")) if hasattr(os, "chown") else ():
            # A file may be new, and its group one that this user cannot give.
            with suppress(OSError):
                _keep_mode_and_group(new, (self.retired / new.relative_to(self.destination)).lstat())


def _keep_mode_and_group(path: Path, old: os.stat_result) -> None:
    if stat.S_IFMT(old.st_mode) != stat.S_IFMT(path.lstat().st_mode):
        return
    # In a setgid folder, new files are meant to have that folder's group.
    if not path.parent.stat().st_mode & stat.S_ISGID or path.is_dir():
        os.chown(path, -1, old.st_gid)
    path.chmod(stat.S_IMODE(old.st_mode))


def copy_access(original: Path, folder: Path) -> None:
    """Give an empty folder the owner, group, mode and access lists of another, and keep it writable."""
    status = original.stat()
    if hasattr(os, "chown"):
        with suppress(PermissionError):  # Only root may give a folder away.
            os.chown(folder, status.st_uid, -1)
        try:
            if folder.stat().st_gid != status.st_gid:
                os.chown(folder, -1, status.st_gid)
        except PermissionError:
            raise PublisherError(
                f"{original} belongs to a group that you are not in, and would lose it. Name another folder."
            ) from None
    # Some file systems have no modes, and refuse to set one.
    with suppress(PermissionError):
        shutil.copystat(original, folder)
        folder.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.utime(folder)


@contextmanager
def staging(destination: Path, key: str | None) -> Iterator[Staging]:
    """Hold the destination against other processes.

    A failure keeps the staged files for the next run with the same key. With no key, the stage starts empty.
    """
    destination = destination.resolve()
    if destination.is_mount() or Path.cwd().is_relative_to(destination):
        raise PublisherError(
            f"{destination} is a mount point or holds the current folder, so it cannot be replaced all at "
            "once. Name a new folder inside it."
        )
    if is_read_only(destination):
        raise PublisherError(f"{destination} is read-only, or lies in such a folder. Name another folder.")
    area, lock = (destination.with_name(f".{destination.name}.partial{end}") for end in ("", ".lock"))
    stage = Staging(destination, area / (key or "build"), area / "retired")
    with locked(lock):
        if not is_staging_area(area):
            raise PublisherError(f"{area} holds files that publisher did not put there. Move it away.")
        try:
            for stale in set(area.glob("*")) - {stage.retired, stage.folder if key else None}:
                _remove(stale)
            stage.folder.mkdir(parents=True, exist_ok=True)
            if stage.previous.is_dir():
                copy_access(stage.previous, stage.folder)
            yield stage
            _remove(area)
        finally:
            for empty in (stage.folder, area):
                with suppress(OSError):
                    empty.rmdir()


def is_read_only(folder: Path) -> bool:
    return folder.is_dir() and not (os.access(folder, os.W_OK) and os.access(folder.parent, os.W_OK))


def is_staging_area(folder: Path) -> bool:
    return all(_STAGED.fullmatch(child.name) or child.name in LITTER for child in folder.glob("*"))


def _remove(folder: Path) -> None:
    if folder.is_dir():
        shutil.rmtree(folder)
