"""Calls to the Hub with a time limit, with retries, and with errors that say what to do and hold no token."""

import json
import logging
import os
import random
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import httpx2
from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import parse_ratelimit_headers

from publisher import events
from publisher.errors import PublisherError, RegistryError
from publisher.registry.interface import ConflictError, MissingFileError

T = TypeVar("T")

_ATTEMPTS = 8
# A machine with no network should hear of it in a second or two.
_ATTEMPTS_TO_CONNECT = 3
_LONGEST_WAIT = 600
_SECRETS = re.compile(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{8,}\S*|(?<=\?)\S+=\S*|(?<=://)[^/\s]+(?=@)")
_LOG_IN = "Set HF_TOKEN to a token that may do this, or run `hf auth login`."


class MissingRepositoryError(RegistryError):
    """The Hub answers the same for a repository that is absent and one that is private."""


def _redacted(text: str) -> str:
    return _SECRETS.sub("***", text)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redacted(record.getMessage()), None
    return True


# The client logs the addresses that it retries, and an upload's address is signed.
logging.getLogger("huggingface_hub.utils._http").addFilter(_redact_record)


def timeout() -> float:
    """Seconds of silence after which a connection counts as stalled."""
    given = os.environ.get("PUBLISHER_TIMEOUT") or "60"
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", given) or not float(given):
        raise PublisherError(f"PUBLISHER_TIMEOUT must be a number of seconds, not {given!r}.")
    return float(given)


def call(action: str, request: Callable[[], T]) -> T:
    """`action` completes "Cannot ...". `request` must be safe to repeat."""
    failures = 0
    while True:
        session = get_session()
        if session.timeout.read is None:
            session.timeout = httpx2.Timeout(timeout())
        try:
            return request()
        except Exception as error:
            failures += 1
            wait_or_raise(action, error, failures)


def wait_or_raise(action: str, error: Exception, failures: int) -> None:
    """Return, after a pause, if another attempt may succeed."""
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The client wraps the errors of an upload.
    response = error.response if isinstance(error, errors.HfHubHTTPError) else None
    if response is not None:
        passing = response.is_server_error or response.status_code in (408, 429)
        cause = f"the Hub answered {response.status_code} {response.reason_phrase}"
    else:
        # Card validation reads even an error page as JSON.
        passing = isinstance(error, httpx2.TransportError | json.JSONDecodeError)
        passing &= not isinstance(error, httpx2.LocalProtocolError | httpx2.UnsupportedProtocol)
        cause = _redacted(f"{constants.ENDPOINT} gave no usable answer ({type(error).__name__}: {error})")
    if not passing:
        raise _explained(action, error) from None
    wait = (_asked_wait(response) if response is not None else None) or random.uniform(0.2, 0.3) * 2**failures
    unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
    if failures >= (_ATTEMPTS_TO_CONNECT if unreachable else _ATTEMPTS) or wait > _LONGEST_WAIT:
        raise RegistryError(f"Cannot {action}: {cause}. Run the command again later.") from None
    events.notice(f"Cannot {action} yet: {cause}. Trying again in {wait:.0f} s.")
    time.sleep(wait)


def _asked_wait(response: httpx2.Response) -> float | None:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 0.5
    after = response.headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else None


def _explained(action: str, error: Exception) -> Exception:
    match error:
        case errors.GatedRepoError():
            kind, cause = RegistryError, f"it is gated. Accept its terms on the Hub. {_LOG_IN}"
        case errors.RepositoryNotFoundError():
            kind, cause = MissingRepositoryError, f"it does not exist, or it is private. {_LOG_IN}"
        case errors.RemoteEntryNotFoundError():
            kind, cause = MissingFileError, "there is no such file."
        case errors.HfHubHTTPError(response=response):
            stale = response.status_code in (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED)
            kind = ConflictError if stale else RegistryError
            said = (error.server_message or response.reason_phrase).rstrip(".")
            hint = f" {_LOG_IN}" if response.status_code in (401, 403) else ""
            cause = f"the Hub answered {response.status_code}: {said}.{hint}"
        case errors.OfflineModeIsEnabled():
            kind, cause = RegistryError, "HF_HUB_OFFLINE is set."
        case httpx2.LocalProtocolError() | UnicodeEncodeError():
            kind, cause = RegistryError, "the token holds characters that no token has."
        case ValueError() | httpx2.HTTPError() | httpx2.InvalidURL() | errors.OIDCError() | RuntimeError():
            # The client reports a refused card or file as ValueError, and Xet's failures as RuntimeError.
            kind, cause = RegistryError, str(error)
        case _:
            return error
    return kind(_redacted(f"Cannot {action}: {cause}"))
