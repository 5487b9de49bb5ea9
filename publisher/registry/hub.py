"""A registry in a namespace of the Hugging Face Hub."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    constants,
    hf_hub_url,
)
from huggingface_hub.errors import HfHubHTTPError

from publisher.artifact.equal_files import distinct_size
from publisher.artifact.parallel import map_in_threads
from publisher.errors import RegistryError
from publisher.registry import hub_upload
from publisher.registry.hub_calls import MissingRepositoryError, RefusedError, call, download
from publisher.registry.interface import (
    MAIN,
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


class _Api(HfApi):
    def _validate_yaml(self, content: str, **options: Any) -> None:
        """The commit checks the card too. A token for one repository, or another server, may lack this."""
        with contextlib.suppress(HfHubHTTPError, json.JSONDecodeError):
            super()._validate_yaml(content, **options)


@dataclass
class _OwnChanges:
    """What this process has done to a repository's refs. The Hub's list of them may lag behind.

    `moves` gives, for a branch and a commit that it was at, the next one; None is for a branch that was
    absent. A tag that is None has been deleted.
    """

    moves: dict[tuple[str, str | None], str] = field(default_factory=dict)
    tags: dict[str, str | None] = field(default_factory=dict)

    def applied_to(self, refs: Refs) -> Refs:
        branches = dict(refs.branches)
        # In the order in which they were made, so that each finds the result of the one before.
        for (branch, before), after in tuple(self.moves.items()):
            if branches.get(branch) == before:
                branches[branch] = after
        return Refs(branches, {tag: commit for tag, commit in {**refs.tags, **self.tags}.items() if commit})


class HubRegistry(Registry):
    """The token is looked up for each request, so that a short-lived one is renewed."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._api = _Api()
        self._own: dict[str, _OwnChanges] = defaultdict(_OwnChanges)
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
        listed = Refs(*({ref.name: ref.target_commit for ref in kind} for kind in (refs.branches, refs.tags)))
        return self._own[model].applied_to(listed)

    def _files(self, model: str, commit: str) -> list[RepoFile]:
        repo = self.repo_id(model)
        found = call(
            f"read {repo}", lambda: list(self._api.list_repo_tree(repo, recursive=True, revision=commit))
        )
        return [entry for entry in found if isinstance(entry, RepoFile)]

    def tree(self, model: str, commit: str) -> dict[str, int]:
        return {file.path: file.size for file in self._files(model, commit)}

    def large_files(self, model: str, commit: str) -> set[str]:
        return {file.path for file in self._files(model, commit) if file.lfs or file.xet_hash}

    def content_ids(self, model: str, commit: str) -> dict[str, str]:
        return {file.path: file.blob_id for file in self._files(model, commit)}

    def stream(self, model: str, commit: str, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        repo = self.repo_id(model)
        return download(f"download {path} of {repo}", hf_hub_url(repo, path, revision=commit), offset)

    def stored_size(self, model: str) -> int | None:
        repo = self.repo_id(model)
        try:
            return call(
                f"read {repo}", lambda: self._api.model_info(repo, expand=["usedStorage"])
            ).used_storage
        except RegistryError:
            return None

    def is_public(self, model: str) -> bool:
        repo = self.repo_id(model)
        try:
            return not call(f"read {repo}", lambda: self._api.model_info(repo)).private
        except (MissingRepositoryError, RefusedError):
            # A token for one repository may not use that route.
            return self.refs(model) is not None

    def prepare(self, model: str, public: bool) -> None:
        repo = self.repo_id(model)
        if self.refs(model) is None:
            call(f"create {repo}", lambda: self._api.create_repo(repo, private=not public, exist_ok=True))
        try:
            call(f"write to {repo}", lambda: self._api.auth_check(repo, write=True))
        except (MissingRepositoryError, RefusedError):
            # Other servers lack that route, and a token for one repository may not use it.
            hub_upload.choose_transfers(repo, MAIN, [CommitOperationAdd("probe", b"probe")])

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
        for name in (MAIN, branch):
            self._own[model].moves.setdefault((name, None), start)

    def commit(self, model: str, branch: str, parent: str, changes: Changes, message: str) -> None:
        repo = self.repo_id(model)
        additions = {
            path: hub_upload.Addition(path, one) for path, one in changes.items() if isinstance(one, Upload)
        }
        with upload_step(model, branch, distinct_size(one.entry for one in additions.values())) as advance:
            hub_upload.send(self._api, repo, branch, list(additions.values()), advance)
        operations: list[CommitOperation] = [
            CommitOperationCopy(path, path, change.commit)
            if isinstance(change, Stored)
            else additions.get(path) or CommitOperationDelete(path, is_folder=False)
            for path, change in changes.items()
        ]
        try:
            # `parent` makes a repeat safe: if the first try landed unheard, the second is a conflict.
            made = call(
                f"commit to {repo}:{branch}",
                lambda: self._api.create_commit(
                    repo, operations, commit_message=message, revision=branch, parent_commit=parent
                ),
            )
        except MissingFileError as error:
            raise ConflictError(f"{repo}:{branch} has changed meanwhile.") from error
        self._own[model].moves[branch, parent] = made.oid

    def create_tag(self, model: str, tag: str, commit: str) -> None:
        repo = self.repo_id(model)
        action, target = f"tag {repo}:{tag}", commit
        try:
            call(action, lambda: self._api.create_tag(repo, tag=tag, revision=commit))
        except ConflictError:
            target = call(action, lambda: self._api.model_info(repo, revision=tag)).sha or commit
        self._own[model].tags[tag] = target

    def delete_tag(self, model: str, tag: str) -> None:
        repo = self.repo_id(model)
        with contextlib.suppress(MissingRepositoryError):
            call(f"delete {repo}:{tag}", lambda: self._api.delete_tag(repo, tag=tag))
        self._own[model].tags[tag] = None
