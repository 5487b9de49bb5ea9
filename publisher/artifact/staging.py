"""Replacing a folder all at once: it is assembled beside its place and renamed into it."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from publisher.cache import locked
from publisher.errors import PublisherError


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


@contextmanager
def staging(destination: Path, key: str) -> Iterator[Staging]:
    """Hold the destination against other processes. A failure keeps the staged files for the next run."""
    destination = destination.resolve()
    if destination.is_mount() or Path.cwd().is_relative_to(destination):
        raise PublisherError(
            f"{destination} is a mount point or holds the current folder, so it cannot be replaced all at "
            "once. Name a new folder inside it."
        )
    area, lock = (destination.with_name(f".{destination.name}.partial{end}") for end in ("", ".lock"))
    stage = Staging(destination, area / key, area / "retired")
    with locked(lock):
        try:
            for stale in set(area.glob("*")) - {stage.folder, stage.retired}:
                _remove(stale)
            stage.folder.mkdir(parents=True, exist_ok=True)
            yield stage
            _remove(area)
        finally:
            for empty in (stage.folder, area):
                with suppress(OSError):
                    empty.rmdir()


def _remove(folder: Path) -> None:
    if folder.is_dir():
        shutil.rmtree(folder)
