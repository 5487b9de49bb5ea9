"""Calls to the Hub with a time limit, with retries, and with errors that say what to do and hold no token."""

import json
import logging
import random
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import httpx2
from huggingface_hub import constants, errors

from publisher import events
from publisher.artifact.parallel import stop_if_asked
from publisher.errors import RegistryError
from publisher.network import LONGEST_WAIT, asked_wait, limit_hub_session, redacted
from publisher.registry.interface import ConflictError, GatedError, MissingFileError

T = TypeVar("T")

_ATTEMPTS = 8
# A machine with no network should hear of it in a second or two.
_ATTEMPTS_TO_CONNECT = 3
_OUR_SIDE = (errors.OfflineModeIsEnabled, httpx2.LocalProtocolError, httpx2.UnsupportedProtocol)
_LOG_IN = "Set HF_TOKEN to a token that may do this, or run `hf auth login`."


class MissingRepositoryError(RegistryError):
    """The Hub answers the same for a repository that is absent and one that is private."""


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), None
    return True


# The client logs the addresses that it retries, and an upload's address is signed.
logging.getLogger("huggingface_hub.utils._http").addFilter(_redact_record)


def call(action: str, request: Callable[[], T]) -> T:
    """`action` completes "Cannot ...". `request` must be safe to repeat."""
    failures = 0
    while True:
        stop_if_asked()
        limit_hub_session()
        try:
            return request()
        except Exception as error:
            failures += 1
            wait_or_raise(action, error, failures)


def wait_or_raise(action: str, error: Exception, failures: int) -> None:
    """Return, after a pause, if another attempt may succeed."""
    stop_if_asked()
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The client wraps the errors of an upload.
    response = error.response if isinstance(error, errors.HfHubHTTPError) else None
    if response is not None:
        passing = response.is_server_error or response.status_code in (408, 429)
        cause = f"the Hub answered {response.status_code} {response.reason_phrase}"
    else:
        # Card validation reads even an error page as JSON, and Xet raises the built-in ConnectionError.
        passing = isinstance(error, httpx2.TransportError | json.JSONDecodeError | ConnectionError)
        passing &= not isinstance(error, _OUR_SIDE)
        cause = redacted(f"{constants.ENDPOINT} gave no usable answer ({type(error).__name__}: {error})")
    if not passing:
        raise _explained(action, error) from None
    wait = (asked_wait(response) if response is not None else None) or random.uniform(0.2, 0.3) * 2**failures
    unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | ConnectionError)
    if failures >= (_ATTEMPTS_TO_CONNECT if unreachable else _ATTEMPTS) or wait > LONGEST_WAIT:
        raise RegistryError(f"Cannot {action}: {cause}. Run the command again later.") from None
    events.notice(f"Cannot {action} yet: {cause}. Trying again in {wait:.0f} s.")
    time.sleep(wait)
    stop_if_asked()


def _explained(action: str, error: Exception) -> Exception:
    match error:
        case errors.GatedRepoError():
            kind: type[RegistryError] = GatedError
            cause = f"it is gated. Accept its terms on the Hub. {_LOG_IN}"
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
    return kind(redacted(f"Cannot {action}: {cause}"))
