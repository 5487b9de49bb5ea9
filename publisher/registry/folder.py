"""A registry in a folder. Readers take no lock, and need no right to write.

MODEL/refs.json holds the branches and tags. MODEL/blobs/SHA256 holds each file once, and each commit as a
JSON list of files. Replacing refs.json is the one step that readers can see.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import xxhash
from pydantic import Field

from publisher.artifact.disk import EagerWriter, chunks_of, require_space, written_to
from publisher.artifact.documents import LEDGER, decode, encode
from publisher.artifact.manifest import FORMAT_VERSION, FileEntry, Record
from publisher.artifact.parallel import reported
from publisher.artifact.verification import compare_content, refuse
from publisher.cache_entries import LITTER, sizes_in
from publisher.errors import RegistryError, VerificationError
from publisher.registry.interface import (
    MAIN,
    Changes,
    ConflictError,
    LostFileError,
    MissingFileError,
    Refs,
    Registry,
    Stored,
    T,
    Upload,
    changed_since_build,
    upload_step,
)

_REFS, _BLOBS, _LOCK, _INCOMING = "refs.json", "blobs", "lock", "incoming"
_ROOM_FOR_DOCUMENTS = 64 * 2**20
_EMPTY_COMMIT = "0" * 64
_Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _RefsFile(Record):
    format_version: int = FORMAT_VERSION
    branches: dict[str, _Hash]
    tags: dict[str, _Hash]


class _CommitFile(Record):
    format_version: int = FORMAT_VERSION
    parent: _Hash
    message: str
    files: dict[str, _Hash]


class FolderRegistry(Registry):
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.location = str(self._root)
        self._commits: dict[str, dict[str, str]] = {_EMPTY_COMMIT: {}}

    def models(self) -> list[str]:
        return sorted(refs.parent.name for refs in self._root.glob(f"*/{_REFS}"))

    def refs(self, model: str) -> Refs | None:
        file = self._root / model / _REFS
        if not file.exists():
            return None
        refs = decode(_RefsFile, _patiently(file.read_bytes), str(file))
        return Refs(refs.branches, refs.tags)

    def tree(self, model: str, commit: str) -> dict[str, int]:
        blobs = {path: self._blob(model, sha256) for path, sha256 in self._files(model, commit).items()}
        return {path: blob.stat().st_size for path, blob in blobs.items() if blob.is_file()}

    def content_ids(self, model: str, commit: str) -> dict[str, str]:
        return dict(self._files(model, commit))

    def local_file(self, model: str, commit: str, path: str) -> Path:
        sha256 = self._files(model, commit).get(path)
        if sha256 is None:
            raise MissingFileError(f"{model} in {self.location} has no {path}.")
        return self._existing_blob(model, sha256)

    def stream(self, model: str, commit: str, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        return chunks_of(self.local_file(model, commit, path), offset)

    def prepare(self, model: str, public: bool) -> None:
        folder = self._root / model
        names = {child.name for child in folder.glob("*")}
        # A first run that was killed before it wrote the refs has left no blob.
        is_begun = _BLOBS in names and not any((folder / _BLOBS).glob("*"))
        if _REFS not in names and names - LITTER - ({_BLOBS, _LOCK, _INCOMING} if is_begun else set()):
            raise RegistryError(f"{folder} holds other files than a registry's. Name another --to folder.")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder / _BLOBS if _BLOBS in names else self._root).close()
        except OSError as error:
            raise RegistryError(f"Cannot write to {folder}: {error.strerror}.") from None

    def first_commit(self, model: str) -> str:
        return _EMPTY_COMMIT

    def create_branch(self, model: str, branch: str) -> None:
        with self._editing(model) as refs:
            refs.branches.setdefault(branch, _EMPTY_COMMIT)

    def commit(self, model: str, branch: str, parent: str, changes: Changes, message: str) -> None:
        with self._editing(model) as refs:
            if refs.branches.get(branch) != parent:
                raise ConflictError(f"{model}:{branch} has changed meanwhile.")
            self._store(model, branch, {p: one for p, one in changes.items() if isinstance(one, Upload)})
            files = dict(self._files(model, parent))
            for path, change in changes.items():
                if change is None:
                    files.pop(path, None)
                elif isinstance(change, Stored):
                    files[path] = self._existing_blob(model, self._files(model, change.commit)[path]).name
                else:
                    files[path] = change.entry.sha256
            if files != self._files(model, parent):
                data = encode(_CommitFile(parent=parent, message=message, files=files))
                refs.branches[branch] = hashlib.sha256(data).hexdigest()
                with self._writing(model, self._blob(model, refs.branches[branch])) as file:
                    file.write(data)

    def create_tag(self, model: str, tag: str, commit: str) -> None:
        with self._editing(model) as refs:
            refs.tags.setdefault(tag, commit)

    def delete_tag(self, model: str, tag: str) -> None:
        with self._editing(model) as refs:
            refs.tags.pop(tag, None)

    def stored_size(self, model: str) -> int:
        return sum(sizes_in(self._root / model / _BLOBS).values())

    def make_room(self, model: str, doomed_tags: Collection[str]) -> None:
        with self._editing(model) as refs:
            # The commits and the history stay, so that a run that is killed here can be repeated.
            commits = {refs.tags[tag] for tag in refs.tags.keys() & doomed_tags}
            spared = commits | {self._files(model, commit).get(LEDGER) for commit in commits}
            for blob in self._garbage(model, refs, doomed_tags):
                if blob.name not in spared and shutil.disk_usage(self._root).free < _ROOM_FOR_DOCUMENTS:
                    blob.unlink()

    def garbage_size(self, model: str, without_tags: Collection[str]) -> int:
        refs = self.refs(model)
        return sum(blob.stat().st_size for blob in self._garbage(model, refs, without_tags)) if refs else 0

    def collect_garbage(self, model: str) -> None:
        with self._editing(model) as refs:
            for blob in self._garbage(model, refs, ()):
                blob.unlink()

    def _garbage(self, model: str, refs: Refs, without_tags: Collection[str]) -> list[Path]:
        commits = {*refs.branches.values(), *(refs.tags[tag] for tag in refs.tags.keys() - without_tags)}
        needed = commits | {sha256 for commit in commits for sha256 in self._files(model, commit).values()}
        return [
            blob for blob in (self._root / model / _BLOBS).glob("[0-9a-f]" * 64) if blob.name not in needed
        ]

    def _blob(self, model: str, sha256: str) -> Path:
        return self._root / model / _BLOBS / sha256

    def _existing_blob(self, model: str, sha256: str) -> Path:
        if not (blob := self._blob(model, sha256)).is_file():
            raise LostFileError(f"The registry has lost {blob}. Restore it from a backup.")
        return blob

    def _files(self, model: str, commit: str) -> dict[str, str]:
        if commit not in self._commits:
            blob = self._existing_blob(model, commit)
            self._commits[commit] = decode(_CommitFile, blob.read_bytes(), str(blob)).files
        return self._commits[commit]

    @contextlib.contextmanager
    def _editing(self, model: str) -> Iterator[Refs]:
        """The refs, to be changed in place. One writer at a time, so that cleaning never races an upload."""
        from filelock import FileLock

        folder = self._root / model
        (folder / _BLOBS).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            (folder / _INCOMING).unlink(missing_ok=True)
            before = self.refs(model) or Refs({MAIN: _EMPTY_COMMIT}, {})
            refs = Refs(dict(before.branches), dict(before.tags))
            yield refs
            if refs != before:
                with self._writing(model, folder / _REFS) as file:
                    file.write(encode(_RefsFile(branches=refs.branches, tags=refs.tags)))

    def _store(self, model: str, branch: str, uploads: dict[str, Upload]) -> None:
        distinct = {upload.entry.sha256: (path, upload) for path, upload in uploads.items()}
        lacking = [(path, upload) for path, upload in distinct.values() if not self._has(model, upload.entry)]
        size = sum(upload.entry.size for _, upload in lacking)
        # A change of the history alone is worth a try however full the disk is, as it may free space.
        require_space(self._root / model, 0 if uploads.keys() == {LEDGER} else size)
        with upload_step(model, branch, size) as advance:
            for path, upload in lacking:
                content = [upload.content] if isinstance(upload.content, bytes) else chunks_of(upload.content)
                chunks = reported(content, advance)
                with self._writing(model, self._blob(model, upload.entry.sha256)) as file:
                    if upload.origin is None:
                        file.writelines(_checked(chunks, upload.entry, path))
                    elif difference := compare_content(path, written_to(chunks, file), upload.entry):
                        refuse(upload.origin, [difference])

    def _has(self, model: str, entry: FileEntry) -> bool:
        """A damaged blob counts as absent, so that publishing it again repairs it."""
        try:
            for _ in _checked(chunks_of(self._blob(model, entry.sha256)), entry, entry.sha256):
                pass
        except (FileNotFoundError, VerificationError):
            return False
        return True

    @contextlib.contextmanager
    def _writing(self, model: str, target: Path) -> Iterator[BinaryIO]:
        """A file that becomes `target` once it is whole."""
        incoming = self._root / model / _INCOMING
        try:
            with EagerWriter(incoming) as file:
                yield file
                file.flush()
                # Otherwise a power cut could leave refs that name a file which never reached the disk.
                os.fsync(file.fileno())
            _patiently(lambda: incoming.replace(target))
        finally:
            incoming.unlink(missing_ok=True)


def _patiently(operation: Callable[[], T]) -> T:
    """Windows refuses, for a moment, to replace a file that is being read, or to read one being replaced."""
    for _ in range(100 if os.name == "nt" else 0):
        with contextlib.suppress(PermissionError):
            return operation()
        time.sleep(0.05)
    return operation()


def _checked(chunks: Iterable[bytes], entry: FileEntry, path: str) -> Iterator[bytes]:
    quick = xxhash.xxh3_128()
    for chunk in chunks:
        quick.update(chunk)
        yield chunk
    if quick.hexdigest() != entry.xxh3:
        raise changed_since_build(path)
