"""Reads a server's refusal: its reason, whether it is a limit, and how long it asks us to wait."""

import json
import re
from contextlib import suppress

import httpx2
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from publisher.transport.redaction import redacted

_STORAGE = re.compile(r"storage|quota", re.IGNORECASE)
_WAIT = re.compile(r"\bin (?:about )?([0-9]{1,6}) (second|minute|hour)")


def response_of(error: Exception) -> httpx2.Response | None:
    """Give the response that an error reports, or None if no server answered."""
    return error.response if isinstance(error, HfHubHTTPError | httpx2.HTTPStatusError) else None


def reason_of(response: httpx2.Response) -> str:
    """Say why the server refused, in its own words where it gives any."""
    said = response.headers.get("X-Error-Message")
    with suppress(httpx2.HTTPError, httpx2.StreamError, ValueError, LookupError, TypeError):
        said = said or json.loads(response.read())["error"]
    return redacted(" ".join(str(said or response.reason_phrase).split())[:500].rstrip("."))


def is_limit(response: httpx2.Response) -> bool:
    """Tell whether the Hub refused for the account's storage, downloads or rate, and not for its rights."""
    status = response.status_code
    return status in (402, 429) or (status == 403 and bool(_STORAGE.search(reason_of(response))))


def asked_wait(response: httpx2.Response) -> float | None:
    """Give the seconds that the server asks us to wait, or None if it names none."""
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 0.5
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return float(after)
    # The limit on commits has no header.
    told = _WAIT.search(reason_of(response)) if response.status_code == 429 else None
    return int(told[1]) * {"second": 1, "minute": 60, "hour": 3600}[told[2]] if told else None
