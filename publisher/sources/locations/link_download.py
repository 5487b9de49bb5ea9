"""A file from a link: resumed, verified and cached by its SHA-256."""

import logging
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

import httpx2
import tenacity
from filelock import FileLock

from publisher import events, network
from publisher.artifact.disk import require_space
from publisher.cache import cache_area, cache_root
from publisher.cache_leases import hold
from publisher.errors import SourceError
from publisher.sources.locations.hashes import hash_of
from publisher.sources.locations.links import file_name_of, public_url
from publisher.sources.locations.places import Listing


def _is_passing(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    is_ours = isinstance(error, httpx2.LocalProtocolError | httpx2.UnsupportedProtocol)
    return (isinstance(error, httpx2.TransportError) and not is_ours) or status in (408, 429) or status >= 500


def _pause(state: tenacity.RetryCallState) -> float:
    response = getattr(state.outcome and state.outcome.exception(), "response", None)
    asked = network.asked_wait(response) if response is not None else None
    if asked:
        events.notice(f"The server asks for a pause of {asked:.0f} s.")
    return min(asked or 0.25 * 2.0**state.attempt_number, network.LONGEST_WAIT)


retrying = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_is_passing),
    wait=_pause,
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)


def _hide_credentials(record: logging.LogRecord) -> bool:
    """httpx2 logs each request's whole URL."""
    if isinstance(record.args, tuple):
        record.args = tuple(public_url(str(a)) if isinstance(a, httpx2.URL) else a for a in record.args)
    return True


logging.getLogger("httpx2").addFilter(_hide_credentials)


class Link(Listing):
    """A store of one file."""

    def __init__(self, url: str, sha256: str) -> None:
        self._url, self._sha256 = url, sha256
        self.file_name = file_name_of(url)
        super().__init__([self.file_name])

    def label(self, path: PurePosixPath) -> str:
        return public_url(self._url)

    def fingerprint(self, path: PurePosixPath) -> str:
        return self._sha256

    def is_at_hand(self, path: PurePosixPath) -> bool:
        return (cache_root() / "downloads" / self._sha256 / "download").is_file()

    def size(self, path: PurePosixPath) -> int:
        return super().size(path) if self.is_at_hand(path) else self._announced_size

    @cached_property
    def _announced_size(self) -> int:
        # Not HEAD, which a link that is signed for GET refuses. The body is never read.
        with (
            suppress(httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, KeyError, ValueError),
            httpx2.stream(
                "GET",
                self._url,
                headers={"Range": "bytes=0-0"},
                follow_redirects=True,
                timeout=network.timeout(),
            ) as response,
        ):
            headers = response.raise_for_status().headers
            return int(headers.get("Content-Range", "").partition("/")[2] or headers["Content-Length"])
        events.notice(f"{public_url(self._url)} does not give its size, so the estimates may be too low.")
        return 0

    def fetch(self, path: PurePosixPath) -> Path:
        entry = cache_area("downloads") / self._sha256
        hold(entry)
        entry.mkdir(exist_ok=True)
        os.utime(entry)
        file, partial = entry / "download", entry / "partial"
        with FileLock(entry / "lock"):
            # What an earlier run left may be damaged, or begun from another link, so it gets a second try.
            for _ in range(2 if file.exists() or partial.exists() else 1):
                if not file.exists():
                    _download(self._url, partial)
                    partial.replace(file)
                if (digest := hash_of(file, "sha256", self.file_name)) == self._sha256:
                    return file
                refusal = self._refusal(file, digest)
                file.unlink()
            raise refusal

    def _refusal(self, file: Path, digest: str) -> SourceError:
        with file.open("rb") as handle:
            is_page = handle.read(256).lstrip().startswith(b"<")
        if is_page:
            return SourceError(
                f"{public_url(self._url)} gave a web page. Use the direct link to the file, with its "
                "token if it needs one, or download it and name it in `path`."
            )
        return SourceError(
            f"{public_url(self._url)} has SHA-256 {digest}, not the recipe's {self._sha256}. "
            "The file has changed or arrived damaged."
        )


def _download(url: str, partial: Path) -> None:
    """No cause is chained, since each holds the whole URL."""
    shown = public_url(url)
    try:
        with httpx2.Client(follow_redirects=True, timeout=network.timeout()) as client:
            while not retrying(_continue, client, url, partial):
                pass
            return
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        advice = "Put a valid token in the link" if status in (401, 403) else "Check the link"
        failure = f"{shown} answered {status}. {advice}, or download the file and name it in `path`."
    except httpx2.TransportError as error:
        cause = network.redacted(str(error)) or "timed out"
        failure = f"Cannot download {shown}: {cause}. Running again resumes the download."
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        failure = f"Cannot download {shown}: {type(error).__name__}. Check the link."
    raise SourceError(failure)


def _continue(client: httpx2.Client, url: str, partial: Path) -> bool:
    """False if the connection broke after some progress, which costs none of the retries."""
    start = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with client.stream("GET", url, headers=headers) as response:
        if start and response.status_code == 416:
            return True
        response.raise_for_status()
        resumes = start > 0 and response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        length = response.headers.get("Content-Length", "")
        remaining = int(length) if re.fullmatch(r"[0-9]{1,18}", length) else None
        require_space(partial.parent, remaining or 0)
        with (
            events.step(f"Downloading {public_url(url)}", remaining) as advance,
            partial.open("ab" if resumes else "wb") as file,
        ):
            try:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    advance(len(chunk))
            except httpx2.TransportError:
                if file.tell() > start:
                    return False
                raise
        return True
