"""What every request has in common: a time limit, respect for a server's wait, and no secret in any text."""

import json
import os
import re
from contextlib import suppress

import httpx2
from huggingface_hub import get_session
from huggingface_hub.utils import hf_raise_for_status, parse_ratelimit_headers

from publisher.errors import PublisherError

LONGEST_WAIT = 600
_SECRETS = re.compile(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{8,}\S*|(?<=\?)\S+=\S*|(?<=://)[^/\s]+(?=@)")
_STORAGE = re.compile(r"storage|quota", re.IGNORECASE)
_WAIT = re.compile(r"\bin (?:about )?([0-9]{1,6}) (second|minute|hour)")


def redacted(text: str) -> str:
    return _SECRETS.sub("***", text)


def timeout() -> float:
    """Seconds of silence after which a connection counts as stalled."""
    given = os.environ.get("PUBLISHER_TIMEOUT") or "60"
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", given) or not float(given):
        raise PublisherError(f"PUBLISHER_TIMEOUT must be a number of seconds, not {given!r}.")
    return float(given)


def _limit_request(request: httpx2.Request) -> None:
    if request.extensions.get("timeout", {}).get("read") is None:
        request.extensions["timeout"] = httpx2.Timeout(timeout()).as_dict()


def _refuse_long_wait(response: httpx2.Response) -> None:
    if response.is_error and (asked_wait(response) or 0) > LONGEST_WAIT:
        hf_raise_for_status(response)


def limit_hub_session() -> None:
    """The Hub client's calls have no time limit, and it sleeps for as long as a server asks."""
    hooks = get_session().event_hooks
    if _limit_request not in hooks["request"]:
        hooks["request"].append(_limit_request)
        hooks["response"].append(_refuse_long_wait)


def reason_of(response: httpx2.Response) -> str:
    """Why the server refused, in its own words where it gives any."""
    said = response.headers.get("X-Error-Message")
    with suppress(httpx2.HTTPError, httpx2.StreamError, ValueError, LookupError, TypeError):
        said = said or json.loads(response.read())["error"]
    return redacted(" ".join(str(said or response.reason_phrase).split())[:500].rstrip("."))


def is_limit(response: httpx2.Response) -> bool:
    """Whether the Hub refused for the account's storage, downloads or rate, and not for its rights."""
    status = response.status_code
    return status in (402, 429) or (status == 403 and bool(_STORAGE.search(reason_of(response))))


def asked_wait(response: httpx2.Response) -> float | None:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 0.5
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return float(after)
    # The limit on commits has no header.
    told = _WAIT.search(reason_of(response)) if response.status_code == 429 else None
    return int(told[1]) * {"second": 1, "minute": 60, "hour": 3600}[told[2]] if told else None
