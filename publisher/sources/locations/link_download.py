"""A file from a link: resumed, verified and cached by its SHA-256."""

import itertools
import logging
import os
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

import httpx2
from filelock import FileLock

from publisher import events
from publisher.artifact.disk import require_space
from publisher.cache import cache_area, cache_root
from publisher.cache_leases import hold
from publisher.errors import SourceError
from publisher.sources.locations.hashes import hash_of
from publisher.sources.locations.links import file_name_of, public_url
from publisher.sources.locations.places import Listing
from publisher.transport.ranged_download import RangedDownload
from publisher.transport.redaction import redacted
from publisher.transport.responses import response_of
from publisher.transport.retries import SOURCE_ATTEMPTS, Retries, timeout


def _hide_credentials(record: logging.LogRecord) -> bool:
    """Shorten each URL in a log record to its public part, since httpx2 logs the whole of it."""
    if isinstance(record.args, tuple):
        record.args = tuple(public_url(str(a)) if isinstance(a, httpx2.URL) else a for a in record.args)
    return True


logging.getLogger("httpx2").addFilter(_hide_credentials)


class Link(Listing):
    """A listing of the one file that a URL gives."""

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
                timeout=timeout(),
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
    """Add the rest of the link's file to `partial`. No cause is chained, since each holds the whole URL."""
    shown = public_url(url)
    try:
        with httpx2.Client() as client:
            retries = Retries(f"download {shown}", _describe, SOURCE_ATTEMPTS)
            _append_rest(RangedDownload(url, lambda: client, retries), partial)
            return
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        advice = "Put a valid token in the link" if status in (401, 403) else "Check the link"
        failure = f"{shown} answered {status}. {advice}, or download the file and name it in `path`."
    except httpx2.TransportError as error:
        failure = f"Cannot download {shown}: {_describe(error)}. Running again resumes the download."
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        failure = f"Cannot download {shown}: {type(error).__name__}. Check the link."
    raise SourceError(failure)


def _describe(error: Exception) -> str:
    """Say what failed, without the server's own words, which may repeat a secret part of the link."""
    response = response_of(error)
    if response is not None:
        return f"the server answered {response.status_code}"
    return redacted(str(error)).rstrip(".") or "timed out"


def _append_rest(download: RangedDownload, partial: Path) -> None:
    start = partial.stat().st_size if partial.exists() else 0
    with closing(download.chunks(start)) as chunks:
        first = next(chunks, b"")  # The size comes with it.
        remaining = None if download.size is None else max(0, download.size - start)
        require_space(partial.parent, remaining or 0)
        with (
            events.step(f"Downloading {public_url(download.url)}", remaining) as advance,
            partial.open("ab") as file,
        ):
            for chunk in itertools.chain([first], chunks):
                file.write(chunk)
                advance(len(chunk))
