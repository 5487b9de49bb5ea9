"""Asks the Hub which sources are gated, that is, which ask people to accept their terms first."""

import contextlib

from pydantic import BaseModel

from publisher import memos
from publisher.artifact.manifest import Lineage
from publisher.artifact.terms import hub_origins
from publisher.cache import key_of
from publisher.errors import SourceError


class _Gating(BaseModel):
    is_gated: bool


class _UnseenError(SourceError):
    """The repository is private or gone."""


def is_gated(repo: str, attempts: int) -> bool:
    """What the Hub says now. A repository that this token cannot see shows no terms to accept."""
    # The client is slow to import, and a local source does not need it.
    from huggingface_hub import HfApi

    from publisher.transport.hub_failures import HubFailure
    from publisher.transport.hub_requests import call_hub

    def error_of(failure: HubFailure) -> SourceError:
        kind = _UnseenError if failure.kind in ("missing repository", "disabled") else SourceError
        return kind(f"Cannot tell whether {repo} is gated: {failure.explanation}")

    with contextlib.suppress(_UnseenError):
        return bool(call_hub(f"read {repo}", lambda: HfApi().model_info(repo), error_of, attempts).gated)
    return False


def gated_repos(lineage: Lineage) -> tuple[str, ...] | None:
    """For the manifest; None if the Hub cannot be asked. Each commit is asked about once."""
    gated = set()
    for origin in hub_origins(lineage):
        key = key_of("gating", origin.name, origin.revision)
        try:
            known = memos.recall("listings", key, _Gating) or memos.remember(
                "listings", key, _Gating(is_gated=is_gated(origin.name, attempts=1))
            )
        except (SourceError, OSError):
            return None
        if known.is_gated:
            gated.add(origin.name)
    return tuple(sorted(gated))
