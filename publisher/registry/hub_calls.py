"""A registry's requests to the Hub, with each kind of failure as the RegistryError that callers catch."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

from publisher.errors import RegistryError
from publisher.registry.interface import ConflictError, GatedError, LimitError, MissingFileError
from publisher.transport.hub_failures import HubFailure, HubFailureKind
from publisher.transport.hub_requests import call_hub, stream_from_hub
from publisher.transport.retries import REGISTRY_ATTEMPTS

T = TypeVar("T")


class MissingRepositoryError(RegistryError):
    """The repository or the revision is absent. The Hub answers the same for a repository that is private."""


class RefusedError(RegistryError):
    """The Hub will not do this for this token, or the server has no such route."""


_ERRORS: dict[HubFailureKind, type[RegistryError]] = {
    "gated": GatedError,
    "disabled": RefusedError,
    "missing repository": MissingRepositoryError,
    "missing revision": MissingRepositoryError,
    "missing file": MissingFileError,
    "conflict": ConflictError,
    "refused": RefusedError,
    "limit": LimitError,
    "full storage": LimitError,
    "other": RegistryError,
}


def call(action: str, request: Callable[[], T], attempts: int = REGISTRY_ATTEMPTS) -> T:
    """Run a call of the Hub's client, which must be safe to repeat. `action` completes "Cannot ..."."""
    return call_hub(action, request, functools.partial(_registry_error, action), attempts)


def download(action: str, url: str, offset: int) -> Generator[bytes, None, None]:
    """Yield a file's bytes from `offset` on."""
    return stream_from_hub(action, url, offset, functools.partial(_registry_error, action), REGISTRY_ATTEMPTS)


def _registry_error(action: str, failure: HubFailure) -> RegistryError:
    advice = " To make room, see `publisher clean releases --help`." if failure.kind == "full storage" else ""
    return _ERRORS[failure.kind](f"Cannot {action}: {failure.explanation}{advice}")
