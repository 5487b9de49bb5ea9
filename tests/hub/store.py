"""What the Hub holds: repositories of commits in memory, and file contents on disk."""

import hashlib
import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path

LFS_SUFFIXES = (".bin", ".ckpt", ".onnx", ".pb", ".png", ".pt", ".safetensors")
LFS_SIZE = 10 * 2**20


class Refusal(Exception):
    def __init__(self, status, message, code=None, **body):
        super().__init__(message)
        self.status, self.code, self.body = status, code, {"error": message, **body}


@dataclass(frozen=True)
class File:
    sha256: str
    size: int
    blob_id: str
    lfs: bool

    @property
    def xet_hash(self):
        return self.sha256[::-1]


@dataclass(frozen=True)
class Commit:
    id: str
    parent: str | None
    title: str
    files: dict


def is_large(path, size):
    return path.endswith(LFS_SUFFIXES) or size > LFS_SIZE


def git_blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Blobs:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, sha256):
        return self.folder / sha256

    def add(self, chunks):
        incoming, hasher = self.folder / f"incoming-{uuid.uuid4().hex}", hashlib.sha256()
        try:
            with incoming.open("wb") as file:
                for chunk in chunks:
                    hasher.update(chunk)
                    file.write(chunk)
            incoming.replace(self.path(hasher.hexdigest()))
        finally:
            incoming.unlink(missing_ok=True)
        return hasher.hexdigest()

    def read(self, sha256):
        with self.path(sha256).open("rb") as file:
            yield from iter(lambda: file.read(2**20), b"")

    def regular(self, data):
        return File(self.add([data]), len(data), git_blob_id(data), lfs=False)

    def large(self, sha256):
        return File(sha256, self.path(sha256).stat().st_size, git_blob_id(sha256.encode()), lfs=True)


@dataclass
class Repo:
    """`uploaded` holds the hashes of the large files that this repository has been given.

    `listed` has each list of refs that was made, from which a lagging Hub answers.
    """

    id: str
    private: bool = False
    gated: bool = False
    id_digits: int = 40
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    uploaded: set = field(default_factory=set)
    listed: list = field(default_factory=list)

    def at(self, revision="main"):
        commit = self.commits.get(self.branches.get(revision) or self.tags.get(revision) or revision)
        if commit is None:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return commit

    def commit(self, branch, files, title, commit_id=None):
        commit_id = commit_id or os.urandom(self.id_digits // 2).hex()
        self.commits[commit_id] = Commit(commit_id, self.branches.get(branch), title, files)
        self.branches[branch] = commit_id
        return commit_id

    def history(self, revision="main"):
        commits = [self.at(revision)]
        while commits[-1].parent:
            commits.append(self.commits[commits[-1].parent])
        return commits
