"""Calls and downloads on the Hub, each with a time limit, retries and translated errors."""

import logging
from collections.abc import Callable, Generator
from typing import TypeVar

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from publisher.artifact.disk import CHUNK_SIZE
from publisher.transport.hub_failures import ErrorMaker, describe_hub_error, translating_hub_errors
from publisher.transport.ranged_download import RangedDownload
from publisher.transport.redaction import redact_log_record
from publisher.transport.responses import asked_wait
from publisher.transport.retries import LONGEST_WAIT, Retries, timeout

T = TypeVar("T")

# The client logs the addresses that it retries, and an upload's address is signed.
logging.getLogger("huggingface_hub.utils._http").addFilter(redact_log_record)


def call_hub(action: str, request: Callable[[], T], make_error: ErrorMaker, attempts: int) -> T:
    """Run a call of the Hub's client, which must be safe to repeat. `action` completes "Cannot ..."."""

    def attempt() -> T:
        _limited_session()
        return request()

    with translating_hub_errors(make_error):
        return Retries(action, describe_hub_error, attempts).run(attempt)


def stream_from_hub(
    action: str, url: str, offset: int, make_error: ErrorMaker, attempts: int
) -> Generator[bytes, None, None]:
    """Yield a file's bytes from `offset` on.

    The client's own download cannot resume after a kill or hash on the way, and may serve stale files.
    """
    download = RangedDownload(
        url,
        _limited_session,
        Retries(action, describe_hub_error, attempts),
        headers=lambda: build_hf_headers() | {constants.X_HF_DOWNLOAD_COUNTER: "1"},
        raise_for_status=hf_raise_for_status,
        allows_parts=True,
        chunk_size=CHUNK_SIZE,
    )
    with translating_hub_errors(make_error):
        yield from download.chunks(offset)


def _limited_session() -> httpx2.Client:
    """Give the client's session, with limits: its calls have none, and it sleeps as long as a server asks."""
    session = get_session()
    if _limit_request not in session.event_hooks["request"]:
        session.event_hooks["request"].append(_limit_request)
        session.event_hooks["response"].append(_refuse_long_wait)
    return session


def _limit_request(request: httpx2.Request) -> None:
    if request.extensions.get("timeout", {}).get("read") is None:
        request.extensions["timeout"] = httpx2.Timeout(timeout()).as_dict()


def _refuse_long_wait(response: httpx2.Response) -> None:
    if response.is_error and (asked_wait(response) or 0) > LONGEST_WAIT:
        hf_raise_for_status(response)
