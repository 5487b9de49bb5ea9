"""A registry in a namespace of the Hugging Face Hub."""

import contextlib
import functools
import io
from collections.abc import Callable, Generator, Iterable, Iterator
from http import HTTPStatus
from typing import BinaryIO

import httpx2
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    constants,
    get_session,
    hf_hub_url,
)
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status

from publisher.artifact.disk import CHUNK_SIZE
from publisher.artifact.parallel import Advance, map_in_threads, stop_if_asked
from publisher.network import timeout
from publisher.registry.hub_calls import MissingRepositoryError, call, wait_or_raise
from publisher.registry.interface import (
    Changes,
    ConflictError,
    MissingFileError,
    Refs,
    Registry,
    Stored,
    T,
    U,
    Upload,
    upload_step,
)

# Stands in for any .gitignore of the repository, which would drop files from a commit without a word.
_IGNORE_NOTHING = "# nothing\n"


class HubRegistry(Registry):
    """The token is looked up for each request, so that a short-lived one is renewed."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._api = HfApi()
        self.location = f"hf://{namespace}"

    def repo_id(self, model: str) -> str:
        return f"{self._namespace}/{model}"

    @property
    def offline(self) -> bool:
        return constants.is_offline_mode()

    def each(self, read: Callable[[T], U], items: Iterable[T]) -> list[U]:
        return map_in_threads(read, items, 8)

    def models(self) -> list[str]:
        found = call(f"list {self.location}", lambda: list(self._api.list_models(author=self._namespace)))
        return sorted(model.id.split("/")[-1] for model in found)

    def refs(self, model: str) -> Refs | None:
        repo = self.repo_id(model)
        try:
            refs = call(f"read {repo}", lambda: self._api.list_repo_refs(repo))
        except MissingRepositoryError:
            return None
        return Refs(*({ref.name: ref.target_commit for ref in kind} for kind in (refs.branches, refs.tags)))

    def tree(self, model: str, commit: str) -> dict[str, int]:
        repo = self.repo_id(model)
        found = call(
            f"read {repo}", lambda: list(self._api.list_repo_tree(repo, recursive=True, revision=commit))
        )
        return {entry.path: entry.size for entry in found if isinstance(entry, RepoFile)}

    def stream(self, model: str, commit: str, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        # Not hf_hub_download, which cannot resume after a kill or hash on the way, and may serve stale files.
        url = hf_hub_url(self.repo_id(model), path, revision=commit)
        failures = 0
        while True:
            try:
                for chunk in _download(url, offset):
                    offset, failures = offset + len(chunk), 0
                    yield chunk
                return
            except Exception as error:
                failures += 1
                wait_or_raise(f"download {path} of {self.repo_id(model)}", error, failures)

    def prepare(self, model: str, public: bool) -> None:
        repo = self.repo_id(model)
        check = functools.partial(call, f"write to {repo}", lambda: self._api.auth_check(repo, write=True))
        try:
            check()
        except MissingRepositoryError:
            call(f"create {repo}", lambda: self._api.create_repo(repo, private=not public, exist_ok=True))
            check()

    def first_commit(self, model: str) -> str:
        repo = self.repo_id(model)
        return call(f"read {repo}", lambda: self._api.list_repo_commits(repo))[-1].commit_id

    def create_branch(self, model: str, branch: str) -> None:
        # From the first commit, so that the branch never shows the files of main as if they were a variant.
        repo, start = self.repo_id(model), self.first_commit(model)
        call(
            f"create the branch {branch} of {repo}",
            lambda: self._api.create_branch(repo, branch=branch, revision=start, exist_ok=True),
        )

    def commit(self, model: str, branch: str, parent: str, changes: Changes, message: str) -> None:
        repo = self.repo_id(model)
        additions = {path: _Addition(path, one) for path, one in changes.items() if isinstance(one, Upload)}
        self._upload(model, branch, list(additions.values()))
        operations: list[CommitOperation] = [
            CommitOperationCopy(path, path, change.commit)
            if isinstance(change, Stored)
            else additions.get(path) or CommitOperationDelete(path, is_folder=False)
            for path, change in changes.items()
        ]
        try:
            # `parent` makes a repeat safe: if the first try landed unheard, the second is a conflict.
            call(
                f"commit to {repo}:{branch}",
                lambda: self._api.create_commit(
                    repo, operations, commit_message=message, revision=branch, parent_commit=parent
                ),
            )
        except MissingFileError as error:
            raise ConflictError(f"{repo}:{branch} has changed meanwhile.") from error

    def _upload(self, model: str, branch: str, additions: list["_Addition"]) -> None:
        """Large files one by one, so that a failure repeats one of them at most."""
        repo = self.repo_id(model)
        small = [addition for addition in additions if addition.unreported <= CHUNK_SIZE]
        large = [[addition] for addition in additions if addition.unreported > CHUNK_SIZE]
        size = sum(addition.unreported for addition in additions)
        with upload_step(model, branch, size) as advance, disable_progress_bars():
            for batch in filter(None, (small, *large)):
                for addition in batch:
                    addition.advance = advance
                send = functools.partial(
                    self._api.preupload_lfs_files,
                    repo,
                    batch,
                    revision=branch,
                    free_memory=False,
                    gitignore_content=_IGNORE_NOTHING,
                )
                call(f"upload to {repo}:{branch}", send)
                for addition in batch:
                    addition.report(addition.unreported)

    def create_tag(self, model: str, tag: str, commit: str) -> None:
        repo = self.repo_id(model)
        call(f"tag {repo}:{tag}", lambda: self._api.create_tag(repo, tag=tag, revision=commit, exist_ok=True))

    def delete_tag(self, model: str, tag: str) -> None:
        def delete() -> None:
            with contextlib.suppress(RevisionNotFoundError):
                self._api.delete_tag(self.repo_id(model), tag=tag)

        call(f"delete {self.repo_id(model)}:{tag}", delete)


def _download(url: str, offset: int) -> Iterator[bytes]:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    limit = httpx2.Timeout(timeout())
    with get_session().stream("GET", url, headers=headers, timeout=limit, follow_redirects=True) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        hf_raise_for_status(response)
        surplus = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
        for chunk in _gathered(response.iter_bytes()):
            if surplus < len(chunk):
                yield chunk[surplus:]
            surplus = max(0, surplus - len(chunk))


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Whole chunks from a socket's small pieces, with fewer copies than `iter_bytes(size)` makes."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= CHUNK_SIZE:
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)


class _Addition(CommitOperationAdd):
    """A file that the client does not hash again, and whose reading counts as progress."""

    def __init__(self, path: str, upload: Upload) -> None:
        super().__init__(path, upload.content)
        self.upload_info.sha256 = bytes.fromhex(upload.entry.sha256)
        self.unreported = upload.entry.size
        self.advance: Advance = lambda _: None

    def report(self, amount: int) -> None:
        stop_if_asked()
        if amount := min(amount, self.unreported):
            self.unreported -= amount
            self.advance(amount)

    @contextlib.contextmanager
    def as_file(self, with_tqdm: bool = False) -> Iterator[BinaryIO]:
        content = self.path_or_fileobj
        with _ReportingFile(content, self.report) if isinstance(content, str) else super().as_file() as file:
            yield file


class _ReportingFile(io.BufferedReader):
    def __init__(self, path: str, report: Advance) -> None:
        super().__init__(io.FileIO(path))
        self._report = report

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._report(len(data))
        return data
