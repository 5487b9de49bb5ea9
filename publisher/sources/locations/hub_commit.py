"""A Hub repository at one commit. Files go to the Hub client's own cache, which other tools share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, ModelInfo, RepoFile, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm
from pydantic import BaseModel

from publisher import events, memos
from publisher.artifact.disk import require_space
from publisher.cache import key_of
from publisher.errors import SourceError
from publisher.families.known import FAMILIES
from publisher.sources.locations.hashes import hash_of
from publisher.sources.locations.places import Listing
from publisher.transport.hub_failures import HubFailure
from publisher.transport.hub_requests import call_hub
from publisher.transport.redaction import redacted
from publisher.transport.retries import SOURCE_ATTEMPTS, timeout

T = TypeVar("T")

# Repositories that their owners have taken down, and the family that names a copy.
_VANISHED = {
    "runwayml/stable-diffusion-v1-5": "sd15",
    "runwayml/stable-diffusion-inpainting": "sd15-inpaint",
    "stabilityai/stable-diffusion-2-1": "sd21",
    "stabilityai/stable-diffusion-2-1-base": "sd21-base",
}
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def _call(repo: str, revision: str, request: Callable[[], T], attempts: int = SOURCE_ATTEMPTS) -> T:
    """Run a call of the Hub's client that reads the repository, and raise SourceError if it fails."""
    try:
        return call_hub(f"read {repo}", request, functools.partial(_source_error, repo, revision), attempts)
    except OSError as error:
        raise SourceError(redacted(f"Cannot download from {repo}: {error}")) from None


def _source_error(repo: str, revision: str, failure: HubFailure) -> SourceError:
    """Word a failure for a recipe's author, with advice on the recipe where it can help."""
    match failure.kind:
        case "gated":
            message = f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}."
        case "missing repository" | "disabled" if repo.lower() in _VANISHED:
            copy = FAMILIES[_VANISHED[repo.lower()]]
            message = f"{repo} is gone from the Hub. Use the copy at {copy.repo}, revision {copy.revision}."
        case "missing repository" | "disabled":
            message = (
                f"The Hub has no repository {repo} that you can read. Check the name. If it is private, "
                f"{_LOG_IN}. If it has been removed, name a mirror or a local copy."
            )
        case "missing revision":
            message = f"{repo} has no revision {revision}. Correct `revision`, or leave it out."
        case "missing file":
            # Only files that the commit listed are asked for, so the commit itself may be gone.
            message = f"Cannot read {repo} at {revision}: {failure.explanation} Check `revision`."
        case _:
            message = f"Cannot read {repo} at {revision}: {failure.explanation}"
    return SourceError(message)


def _model_info(repo: str, revision: str | None) -> ModelInfo:
    ask = functools.partial(HfApi().model_info, repo, revision=revision, timeout=timeout())
    return _call(repo, revision or "main", ask)


def commit_of(repo: str, revision: str | None) -> str:
    """Ask the Hub which commit a revision names. The client's own look-ups fall back to stale local data."""
    commit = _model_info(repo, revision).sha
    if not commit:
        raise SourceError(f"The Hub names no commit for {repo}. Pin one in `revision`.")
    return commit


def license_of(repo: str, commit: str) -> str | None:
    """Give the licence that the repository's card names, if it names one."""
    card = _model_info(repo, commit).card_data
    return card.license if card and isinstance(card.license, str) else None


class _CommitListing(BaseModel):
    """For each path, the file's size, and its SHA-256 where the Hub has one."""

    files: dict[str, tuple[int, str | None]]


def _list_files(repo: str, commit: str) -> _CommitListing:
    """List the files of a commit. It never changes, so the answer is kept in the cache."""
    key = key_of(repo, commit)
    if known := memos.recall("listings", key, _CommitListing):
        return known
    entries = _call(repo, commit, lambda: list(HfApi().list_repo_tree(repo, recursive=True, revision=commit)))
    files = {e.path: (e.size, e.lfs.sha256 if e.lfs else None) for e in entries if isinstance(e, RepoFile)}
    # Anyone may list a gated repository, and gets asterisks for its hashes until its terms are accepted.
    if any(sha256 and not re.fullmatch("[0-9a-f]{64}", sha256) for _, sha256 in files.values()):
        events.notice(f"{repo} is gated, and its terms have not been accepted with this token.")
        return _CommitListing(files={path: (size, None) for path, (size, _) in files.items()})
    return memos.remember("listings", key, _CommitListing(files=files))


def _reporting_to(advance: Callable[[int], None]) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, n: int) -> None:
            """Having this and the next keeps Xet from opening a second bar, which would count twice."""

        def set_transfer_postfix_str(self, *arguments: Any, **options: Any) -> None:
            pass

    return Bar


class HubCommit(Listing):
    def __init__(self, repo: str, commit: str) -> None:
        self._repo, self._commit = repo, commit
        self._files = _list_files(repo, commit).files
        super().__init__(self._files)

    def label(self, path: PurePosixPath) -> str:
        return str(self._repo / path)

    def fingerprint(self, path: PurePosixPath) -> str:
        return self._files[str(path)][1] or key_of(self._repo, self._commit, str(path))

    def size(self, path: PurePosixPath) -> int:
        return self._files[str(path)][0]

    def is_at_hand(self, path: PurePosixPath) -> bool:
        return isinstance(try_to_load_from_cache(self._repo, str(path), revision=self._commit), str)

    def sha256(self, path: PurePosixPath) -> str:
        """Give the Hub's hash where it has one, which needs no download. `fetch` holds the file to it."""
        return self._files[str(path)][1] or super().sha256(path)

    def fetch(self, path: PurePosixPath) -> Path:
        """Give the file, verified. The client checks only a download's size, and nothing of a cached file."""
        cached = try_to_load_from_cache(self._repo, str(path), revision=self._commit)
        if isinstance(cached, str) and self._is_intact(path, Path(cached)):
            return Path(cached)
        size = self._files[str(path)][0]
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        require_space(Path(constants.HF_HUB_CACHE), size)
        for force in (isinstance(cached, str), True):
            with events.step(f"Downloading {self.label(path)}", size) as advance:
                file = self._download(path, force, advance)
            if self._is_intact(path, file):
                return file
        raise SourceError(f"{self.label(path)} arrived damaged twice. Check the network or its proxy.")

    def _download(self, path: PurePosixPath, force: bool, advance: Callable[[int], None]) -> Path:
        download = functools.partial(
            hf_hub_download,
            self._repo,
            str(path),
            revision=self._commit,
            force_download=force,
            tqdm_class=_reporting_to(advance),
        )
        # The client repeats and resumes this by itself.
        return Path(_call(self._repo, self._commit, download, attempts=1))

    def _is_intact(self, path: PurePosixPath, file: Path) -> bool:
        size, sha256 = self._files[str(path)]
        return file.stat().st_size == size and (not sha256 or hash_of(file, "sha256") == sha256)
