"""Turns the errors of the Hub's client into a kind of failure and words that say what to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import httpx2
from huggingface_hub import constants, errors

from publisher.errors import PublisherError
from publisher.transport.redaction import redacted
from publisher.transport.responses import is_limit, reason_of, response_of
from publisher.transport.retries import is_transient, unwrapped

HubFailureKind = Literal[
    "gated",
    "disabled",
    "missing repository",
    "missing revision",
    "missing file",
    "conflict",
    "refused",
    "limit",
    "full storage",
    "other",
]

LOG_IN = "Set HF_TOKEN to a token that may do this, or run `hf auth login`."
_TRY_LATER = "Run the command again later."
# The client reports a refused card or file as ValueError.
_CLIENT_ERRORS = (
    ValueError,
    RuntimeError,
    httpx2.HTTPError,
    httpx2.InvalidURL,
    errors.OIDCError,
    errors.XetDownloadError,
)


@dataclass(frozen=True)
class HubFailure:
    """Why a request to the Hub failed. `explanation` follows "Cannot ...: " and holds no credentials."""

    kind: HubFailureKind
    explanation: str


# Makes the error that the caller's own users expect.
ErrorMaker = Callable[[HubFailure], PublisherError]


@contextmanager
def translating_hub_errors(make_error: ErrorMaker) -> Iterator[None]:
    """Raise `make_error`'s error for a failure of the Hub's client. Other errors are only unwrapped."""
    try:
        yield
    except Exception as error:
        cause = unwrapped(error)
        failure = _failure_of(cause)
        # No chain, since the client's own text can hold a token or a signed link.
        raise (make_error(failure) if failure else cause) from None


def describe_hub_error(error: Exception) -> str:
    """Say what the Hub answered, or that it did not."""
    response = response_of(error)
    if response is None:
        return redacted(f"{constants.ENDPOINT} gave no usable answer ({type(error).__name__}: {error})")
    return f"the Hub answered {response.status_code}: {reason_of(response)}"


def _failure_of(error: Exception) -> HubFailure | None:
    response = response_of(error)
    if response is not None:
        return _refusal(error, response)
    if is_transient(error):
        return HubFailure("other", f"{describe_hub_error(error)}. {_TRY_LATER}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubFailure("other", "HF_HUB_OFFLINE is set.")
    if isinstance(error, httpx2.LocalProtocolError | UnicodeEncodeError):
        return HubFailure("other", "the token holds characters that no token has. Check HF_TOKEN.")
    return HubFailure("other", redacted(str(error))) if isinstance(error, _CLIENT_ERRORS) else None


def _refusal(error: Exception, response: httpx2.Response) -> HubFailure:
    """Classify an answer. It goes by the status where it can, because other servers send no X-Error-Code."""
    status, said = response.status_code, f"{describe_hub_error(error)}."
    if isinstance(error, errors.GatedRepoError):
        return HubFailure("gated", f"it is gated. Accept its terms on the Hub. {LOG_IN}")
    if is_limit(response) and status == 403:
        return HubFailure("full storage", said)
    if is_limit(response) or is_transient(error):
        return HubFailure("limit" if is_limit(response) else "other", f"{said} {_TRY_LATER}")
    if isinstance(error, errors.DisabledRepoError):
        return HubFailure("disabled", said)
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
        return _absence(error, response.request.url.path, said)
    if status in (409, 412):
        return HubFailure("conflict", said)
    if status in (401, 403):
        return HubFailure("refused", f"{said} {LOG_IN}")
    return HubFailure("refused" if status in (405, 501) else "other", said)


def _absence(error: Exception, url_path: str, said: str) -> HubFailure:
    is_about_files = "/resolve/" in url_path or "/commit/" in url_path
    if is_about_files and not isinstance(error, errors.RepositoryNotFoundError):
        return HubFailure("missing file", said)
    if isinstance(error, errors.RevisionNotFoundError):
        return HubFailure("missing revision", said)
    return HubFailure("missing repository", f"it does not exist, or it is private. {LOG_IN}")
