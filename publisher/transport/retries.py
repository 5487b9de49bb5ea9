"""The retry policy: when a request has failed, which failures get another attempt, and after what pause."""

import json
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import httpx2
from huggingface_hub.errors import LocalEntryNotFoundError

from publisher import events
from publisher.artifact.parallel import stop_if_asked
from publisher.errors import PublisherError
from publisher.transport.responses import asked_wait, response_of

T = TypeVar("T")

# A registry gets more attempts than a source, because giving up there can waste a finished build.
REGISTRY_ATTEMPTS, SOURCE_ATTEMPTS = 8, 5
# A machine with no network should hear of it in a second or two.
_ATTEMPTS_TO_CONNECT = 3
# In seconds. The pause doubles with each failure in a row.
FIRST_PAUSE, LONGEST_WAIT = 0.5, 600


def timeout() -> float:
    """Give the seconds of silence after which a connection counts as stalled."""
    given = os.environ.get("PUBLISHER_TIMEOUT") or "60"
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", given) or not float(given):
        raise PublisherError(f"PUBLISHER_TIMEOUT must be a number of seconds, not {given!r}.")
    return float(given)


def unwrapped(error: Exception) -> Exception:
    """Give the real failure where the Hub's client has wrapped it, as it does in uploads and downloads."""
    is_wrapper = isinstance(error, RuntimeError | LocalEntryNotFoundError)
    return error.__cause__ if is_wrapper and isinstance(error.__cause__, Exception) else error


def is_transient(error: Exception) -> bool:
    """Tell whether the same request may succeed later."""
    response = response_of(error)
    if response is not None:
        status = response.status_code
        return status in (408, 429) or (response.is_server_error and status != 501)
    is_our_fault = isinstance(error, httpx2.LocalProtocolError | httpx2.UnsupportedProtocol)
    return isinstance(error, httpx2.TransportError | json.JSONDecodeError) and not is_our_fault


@dataclass(frozen=True)
class Retries:
    """Repeats a request after transient failures, and tells the user of each pause.

    `action` completes "Cannot ...". `describe` puts a failure into words that hold no credentials. The last
    failure is raised as it is, for the caller to translate.
    """

    action: str
    describe: Callable[[Exception], str]
    attempts: int

    def run(self, request: Callable[[], T]) -> T:
        """Give the result of `request`, which must be safe to repeat."""
        failures = 0
        while True:
            stop_if_asked()
            try:
                return request()
            except Exception as error:
                failures += 1
                self.pause_or_raise(error, failures)

    def pause_or_raise(self, error: Exception, failures: int) -> None:
        """Sleep until the next attempt is due, or raise the error if it gets none."""
        stop_if_asked()
        cause = unwrapped(error)
        is_unreachable = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
        attempts = min(self.attempts, _ATTEMPTS_TO_CONNECT) if is_unreachable else self.attempts
        if not is_transient(cause) or failures >= attempts:
            raise error
        response = response_of(cause)
        asked = None if response is None else asked_wait(response)
        pause = asked or random.uniform(0.8, 1.2) * FIRST_PAUSE * 2 ** (failures - 1)
        if pause > LONGEST_WAIT:
            raise error
        events.notice(f"Cannot {self.action} yet: {self.describe(cause)}. Trying again in {pause:.0f} s.")
        time.sleep(pause)
        stop_if_asked()
