"""A pipeline's folder in a zip archive, as file-sharing sites hand folders out."""

import os
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from publisher.artifact.disk import require_space
from publisher.cache import cache_area, key_of, write_entry
from publisher.cache_leases import hold
from publisher.errors import SourceError
from publisher.sources.locations import model_files
from publisher.sources.locations.hashes import hash_of
from publisher.sources.locations.places import Listing, Place

_FAILURES = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class Archive(Listing):
    """Members are unpacked as they are needed, under names of our own, so none can leave the cache."""

    def __init__(self, file: Place, members: list[zipfile.ZipInfo]) -> None:
        self._file, self._fingerprint = file, file.fingerprint()
        # Some Windows tools write backslashes.
        self._members = {
            str(PurePosixPath(member.filename.replace("\\", "/"))): member
            for member in members
            if not member.filename.endswith(("/", "\\"))
        }
        super().__init__(self._members)

    def label(self, path: PurePosixPath) -> str:
        return f"{self._file}/{path}".removesuffix("/.")

    def fingerprint(self, path: PurePosixPath) -> str:
        return key_of(self._fingerprint, str(path))

    def size(self, path: PurePosixPath) -> int:
        return self._members[str(path)].file_size

    def fetch(self, path: PurePosixPath) -> Path:
        entry = cache_area("archives") / self._fingerprint
        hold(entry)
        entry.mkdir(exist_ok=True)
        os.utime(entry)
        # The hash in a file's name shows whether it is still what was unpacked.
        stem = key_of(str(path))
        for file in entry.glob(f"{stem}-*"):
            if file.name == f"{stem}-{hash_of(file, 'xxh3', path.name)}":
                return file
            file.unlink()
        member, unpacked = self._members[str(path)], entry / f"{stem}.{os.getpid()}"
        require_space(entry, member.file_size)
        try:
            with (
                zipfile.ZipFile(self._file.fetch()) as archive,
                archive.open(member) as packed,
                write_entry(unpacked) as output,
            ):
                shutil.copyfileobj(packed, output, 2**20)
        except _FAILURES as error:
            raise SourceError(f"Cannot unpack {self.label(path)}: {error}.") from None
        return unpacked.replace(entry / f"{stem}-{hash_of(unpacked, 'xxh3', path.name)}")


def unpacked(place: Place) -> Place:
    """The pipeline inside, if `place` is a zip archive of one. A .ckpt file is a zip archive too."""
    if not place.is_file() or place.path.suffix.lower() in model_files.WEIGHT_SUFFIXES:
        return place
    try:
        with zipfile.ZipFile(place.fetch()) as archive:
            members = archive.infolist()
    except _FAILURES:
        return place
    paths = (PurePosixPath(member.filename.replace("\\", "/")) for member in members)
    roots = [path.parent for path in paths if path.name == model_files.INDEX]
    if len(roots) > 1:
        raise SourceError(f"{place} holds {len(roots)} pipelines. Unpack it and name one of them in `path`.")
    return Place(Archive(place, members), roots[0]) if roots else place
