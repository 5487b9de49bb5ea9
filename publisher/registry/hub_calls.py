"""Calls to the Hub with a time limit, with retries, and with errors that say what to do and hold no token."""

import json
import logging
import random
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import httpx2
from huggingface_hub import constants, errors

from publisher import events
from publisher.artifact.parallel import stop_if_asked
from publisher.errors import RegistryError
from publisher.network import LONGEST_WAIT, asked_wait, is_limit, limit_hub_session, reason_of, redacted
from publisher.registry.interface import ConflictError, GatedError, LimitError, MissingFileError

T = TypeVar("T")

_ATTEMPTS = 8
# The client makes this many at each request of an upload, so those get no more from us.
CLIENT_ATTEMPTS = 6
# A machine with no network should hear of it in a second or two.
_ATTEMPTS_TO_CONNECT = 3
_OUR_SIDE = (errors.OfflineModeIsEnabled, httpx2.LocalProtocolError, httpx2.UnsupportedProtocol)
_LOG_IN = "Set HF_TOKEN to a token that may do this, or run `hf auth login`."


class MissingRepositoryError(RegistryError):
    """The Hub answers the same for a repository that is absent and one that is private."""


class RefusedError(RegistryError):
    """The Hub will not do this for this token, or the server has no such route."""


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), None
    return True


# The client logs the addresses that it retries, and an upload's address is signed.
logging.getLogger("huggingface_hub.utils._http").addFilter(_redact_record)


def call(action: str, request: Callable[[], T], attempts: int = _ATTEMPTS) -> T:
    """`action` completes "Cannot ...". `request` must be safe to repeat."""
    failures = 0
    while True:
        stop_if_asked()
        limit_hub_session()
        try:
            return request()
        except Exception as error:
            failures += 1
            wait_or_raise(action, error, failures, attempts)


def wait_or_raise(action: str, error: Exception, failures: int, attempts: int = _ATTEMPTS) -> None:
    """Return, after a pause, if another attempt may succeed."""
    stop_if_asked()
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The client wraps the errors of an upload.
    response = error.response if isinstance(error, errors.HfHubHTTPError) else None
    if response is not None:
        passing = response.status_code in (408, 429) or (
            response.is_server_error and response.status_code != 501
        )
        cause = f"the Hub answered {response.status_code}: {reason_of(response)}"
    else:
        passing = isinstance(error, httpx2.TransportError | json.JSONDecodeError)
        passing &= not isinstance(error, _OUR_SIDE)
        cause = redacted(f"{constants.ENDPOINT} gave no usable answer ({type(error).__name__}: {error})")
    if not passing:
        raise _explained(action, error) from None
    wait = (asked_wait(response) if response is not None else None) or random.uniform(0.2, 0.3) * 2**failures
    unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
    if failures >= min(attempts, _ATTEMPTS_TO_CONNECT if unreachable else attempts) or wait > LONGEST_WAIT:
        kind = LimitError if response is not None and is_limit(response) else RegistryError
        raise kind(f"Cannot {action}: {cause}. Run the command again later.") from None
    events.notice(f"Cannot {action} yet: {cause}. Trying again in {wait:.0f} s.")
    time.sleep(wait)
    stop_if_asked()


def _explained(action: str, error: Exception) -> Exception:
    match error:
        case errors.GatedRepoError():
            kind: type[RegistryError] = GatedError
            cause = f"it is gated. Accept its terms on the Hub. {_LOG_IN}"
        case errors.HfHubHTTPError(response=response):
            kind, cause = _refusal(error, response)
        case errors.OfflineModeIsEnabled():
            kind, cause = RegistryError, "HF_HUB_OFFLINE is set."
        case httpx2.LocalProtocolError() | UnicodeEncodeError():
            kind, cause = RegistryError, "the token holds characters that no token has."
        case ValueError() | httpx2.HTTPError() | httpx2.InvalidURL() | errors.OIDCError() | RuntimeError():
            # The client reports a refused card or file as ValueError.
            kind, cause = RegistryError, str(error)
        case _:
            return error
    return kind(redacted(f"Cannot {action}: {cause}"))


def _refusal(error: Exception, response: httpx2.Response) -> tuple[type[RegistryError], str]:
    """Goes by the status where it can, because other servers send no X-Error-Code."""
    status = response.status_code
    said = f"the Hub answered {status}: {reason_of(response)}."
    if is_limit(response):
        advice = " To make room, see `publisher clean releases --help`." if status == 403 else ""
        return LimitError, said + advice
    is_absent = isinstance(error, errors.RepositoryNotFoundError)
    if status == 404 and not is_absent and re.search("/(resolve|commit)/", response.request.url.path):
        return MissingFileError, said
    if status == 404 or is_absent:
        return MissingRepositoryError, f"it does not exist, or it is private. {_LOG_IN}"
    if status in (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED):
        return ConflictError, said
    if status in (401, 403):
        return RefusedError, f"{said} {_LOG_IN}"
    return RefusedError if status in (405, 501) else RegistryError, said
