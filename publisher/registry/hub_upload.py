"""Sending files ahead of a commit, through Xet or LFS: with progress, a stall limit and a check of the bytes.

The client offers none of the three for Xet, so this drives hf_xet itself and fills in the client's operation.
"""

import contextlib
import functools
import io
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from datetime import timedelta
from typing import Any, BinaryIO
from urllib.parse import quote

import xxhash
from huggingface_hub import CommitOperationAdd, HfApi, constants, get_session
from huggingface_hub._commit_api import _fetch_upload_modes
from huggingface_hub.lfs import post_lfs_batch_info
from huggingface_hub.utils import (
    build_hf_headers,
    disable_progress_bars,
    hf_raise_for_status,
)
from huggingface_hub.utils._runtime import is_xet_available

from publisher import events
from publisher.artifact.manifest import FileEntry
from publisher.artifact.parallel import Advance, Workers, stop_if_asked
from publisher.errors import RegistryError
from publisher.registry.hub_calls import call
from publisher.registry.interface import Upload, changed_since_build
from publisher.transport.redaction import redacted
from publisher.transport.retries import timeout

# Stands in for any .gitignore of the repository, which would drop files from a commit without a word.
_IGNORE_NOTHING = "# nothing\n"
# The client makes this many at each request of an upload, so those get no more from us.
_CLIENT_ATTEMPTS = 6
_STALLS = 3
_POLL_SECONDS = 0.1


class Addition(CommitOperationAdd):
    """A file whose hashes are known. Reading it counts as progress, and fails if it has changed."""

    def __init__(self, path: str, upload: Upload) -> None:
        super().__init__(path, upload.content)
        self.upload_info.sha256 = bytes.fromhex(upload.entry.sha256)
        self.entry = upload.entry
        self.advance: Advance = lambda _: None
        self._reported = 0

    def reach(self, position: int) -> None:
        stop_if_asked()
        if (amount := min(position, self.entry.size) - self._reported) > 0:
            self._reported += amount
            self.advance(amount)

    @contextlib.contextmanager
    def as_file(self, with_tqdm: bool = False) -> Iterator[BinaryIO]:
        content = self.path_or_fileobj
        with _CheckedFile(content, self) if isinstance(content, str) else super().as_file() as file:
            yield file


class _CheckedFile(io.BufferedReader):
    """Withholds the last bytes of a file that has changed. The client goes back to send a part again."""

    def __init__(self, path: str, addition: Addition) -> None:
        super().__init__(io.FileIO(path))
        self._addition, self._hasher, self._hashed = addition, xxhash.xxh3_128(), 0

    def read(self, size: int | None = -1, /) -> bytes:
        start, data, entry = self.tell(), super().read(size), self._addition.entry
        if start <= self._hashed < start + len(data):
            self._hasher.update(memoryview(data)[self._hashed - start :])
            self._hashed = start + len(data)
        if self._hashed >= entry.size and self._hasher.hexdigest() != entry.xxh3:
            raise changed_since_build(self._addition.path_in_repo)
        self._addition.reach(self._hashed)
        return data


def choose_transfers(repo: str, branch: str, additions: Sequence[CommitOperationAdd]) -> None:
    """Ask which files the Hub keeps outside git. Only someone who may write gets an answer."""

    def ask() -> None:
        revision, headers = quote(branch, safe=""), build_hf_headers()
        _fetch_upload_modes(additions, "model", repo, headers, revision, gitignore_content=_IGNORE_NOTHING)

    call(f"write to {repo}:{branch}", ask, attempts=1)


def send(api: HfApi, repo: str, branch: str, additions: Sequence[Addition], advance: Advance) -> None:
    """Upload the files in turn, so that a failure loses one of them at most. Equal files go up once."""
    for addition in additions:
        if addition.upload_info.size != addition.entry.size:
            raise changed_since_build(addition.path_in_repo)
    choose_transfers(repo, branch, additions)
    action = f"upload to {repo}:{branch}"
    held = _held_already(repo, branch, additions) if is_xet_available() else set()
    first_with: dict[FileEntry, Addition] = {}
    for addition in additions:
        first = first_with.setdefault(addition.entry, addition)
        if first is addition:
            addition.advance = advance
        if first._is_uploaded and first._upload_mode == addition._upload_mode:
            addition._xet_hash, addition._is_uploaded = first._xet_hash, True
        elif addition._upload_mode == "lfs" and addition.entry.sha256 in held:
            addition._is_uploaded = True
        elif addition._upload_mode != "regular" and is_xet_available():
            _send_through_xet(repo, branch, addition, action)
        elif addition._upload_mode != "regular":
            upload = functools.partial(
                api.preupload_lfs_files, repo, [addition], revision=branch, free_memory=False
            )
            with disable_progress_bars():
                call(action, upload, attempts=1)
        addition.reach(addition.entry.size)


def _held_already(repo: str, branch: str, additions: Sequence[Addition]) -> set[str]:
    """The hashes of the large files that another variant or release has too.

    Xet would read each in full to find that out, and on a fresh machine send some of it again.
    """
    large = [addition.upload_info for addition in additions if addition._upload_mode == "lfs"]
    ask = functools.partial(post_lfs_batch_info, large, None, "model", repo, quote(branch, safe=""))
    with contextlib.suppress(RegistryError):
        objects = call(f"read {repo}", ask, attempts=1)[0] if large else []
        return {one["oid"] for one in objects if one.get("actions") is None}
    return set()


def _xet_session() -> Any:
    import hf_xet

    # Its pauses between attempts, all together, must not pass for a stall.
    longest_pause = timedelta(seconds=timeout() / 16)
    settings = {"client.retry_max_attempts": _CLIENT_ATTEMPTS - 1, "client.retry_max_duration": longest_pause}
    return hf_xet.XetSession(hf_xet.XetConfig().with_config(settings | {"telemetry.enabled": False}))


def _xet_access(url: str) -> dict[str, Any]:
    """hf_xet could ask for this itself, but drops the Hub's reason for a refusal."""
    headers = build_hf_headers()
    response = get_session().get(url, headers=headers)
    hf_raise_for_status(response)
    try:
        return {
            "endpoint": response.headers[constants.HUGGINGFACE_HEADER_X_XET_ENDPOINT],
            "token": response.headers[constants.HUGGINGFACE_HEADER_X_XET_ACCESS_TOKEN],
            "token_expiry_unix_secs": int(response.headers[constants.HUGGINGFACE_HEADER_X_XET_EXPIRATION]),
            "token_refresh_url": url,
            "token_refresh_headers": headers,
        }
    except KeyError:
        raise ValueError("the server offers no Xet. Set HF_HUB_DISABLE_XET=1.") from None


def _send_through_xet(repo: str, branch: str, addition: Addition, action: str) -> None:
    url = f"{constants.ENDPOINT}/api/models/{repo}/xet-write-token/{quote(branch, safe='')}"
    for _ in range(_STALLS):
        try:
            sent = _transfer(call(action, functools.partial(_xet_access, url)), addition)
        except (RuntimeError, OSError, ValueError) as error:
            raise RegistryError(redacted(f"Cannot {action}: {error}")) from None
        if sent is None:
            events.notice(f"Cannot {action} yet: nothing has moved for {timeout():g} s.")
        # Xet takes this hash of the very bytes that it stores.
        elif sent.sha256 != addition.entry.sha256:
            raise changed_since_build(addition.path_in_repo)
        else:
            addition._xet_hash, addition._is_uploaded = sent.hash, True
            return
    raise RegistryError(f"Cannot {action}: it stalled {_STALLS} times. Run the command again later.")


def _transfer(access: dict[str, Any], addition: Addition) -> Any:
    """What Xet knows of the file once it is stored, or None if the transfer stalled."""
    import hf_xet

    session, content = _xet_session(), addition.path_or_fileobj
    with Workers(1) as workers:
        try:
            commit = session.new_upload_commit(**access)
            start = commit.start_upload_file if isinstance(content, str) else commit.start_upload_bytes
            upload = start(content, sha256=hf_xet.COMPUTE_SHA256)
            finished = workers.submit(commit.wait_to_finish)
            state, moved = None, time.monotonic()
            while wait([finished], _POLL_SECONDS).not_done:
                progress = commit.progress()
                addition.reach(progress.total_bytes_completed)
                now = (
                    progress.total_bytes_completed,
                    progress.total_transfer_bytes_completed,
                    repr(progress.shard),
                )
                # The Hub then checks what it was sent, in silence, and that takes longer for a larger file.
                is_sent = progress.total_transfer_bytes_completed >= progress.total_transfer_bytes
                limit = timeout() * (1 + is_sent * addition.entry.size / 10**9)
                if now != state:
                    state, moved = now, time.monotonic()
                elif time.monotonic() - moved > limit:
                    return None
            finished.result()
            return upload.result().xet_info
        finally:
            session.sigint_abort()
