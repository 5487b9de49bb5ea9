"""What every request has in common: a time limit, respect for a server's wait, and no secret in any text."""

import os
import re

import httpx2
from huggingface_hub import get_session
from huggingface_hub.utils import parse_ratelimit_headers

from publisher.errors import PublisherError

LONGEST_WAIT = 600
_SECRETS = re.compile(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{8,}\S*|(?<=\?)\S+=\S*|(?<=://)[^/\s]+(?=@)")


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


def limit_hub_session() -> None:
    """The Hub client's calls have no time limit, and its listings switch off one that the session has."""
    hooks = get_session().event_hooks["request"]
    if _limit_request not in hooks:
        hooks.append(_limit_request)


def asked_wait(response: httpx2.Response) -> float | None:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 0.5
    after = response.headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else None
