"""Keeps a non-commercial or gated model out of public repositories, unless its maintainer chose one.

The choice is `--public` on a command that names the model. It is made once: a public repository that offers
a variant with the same restrictions takes further ones.
"""

from collections.abc import Sequence
from dataclasses import replace

from publisher import events
from publisher.artifact.manifest import Manifest
from publisher.artifact.terms import Terms, hub_origins
from publisher.errors import RegistryError
from publisher.registry.repository import Repository
from publisher.transport.gating import is_gated
from publisher.transport.retries import REGISTRY_ATTEMPTS
from publisher.units import format_list


def _restrictions_now(terms: Terms) -> list[str]:
    """A repository can be gated after a build, so the Hub is asked again."""
    repos = {origin.name for origin in hub_origins(terms.lineage)} - set(terms.gated_repos)
    gated = [repo for repo in sorted(repos) if is_gated(repo, REGISTRY_ATTEMPTS)]
    return replace(terms, gated=(*terms.gated, *gated)).restrictions


def _restrictions_as_released(manifest: Manifest) -> list[str]:
    terms = Terms.of(manifest)
    return _restrictions_now(terms) if manifest.gated is None else terms.restrictions


def may_start_public(repository: Repository, terms: Terms, command: str) -> bool:
    """Whether a default may make this new repository public. `command` would make the choice."""
    if restrictions := _restrictions_now(terms):
        events.notice(
            f"{repository} is made private, because {format_list(restrictions, 4)}. If those terms let you "
            f"share it, make it public in its settings on the Hub. `{command}` does so from the start."
        )
    return not restrictions


def require_choice(repository: Repository, models: Sequence[Terms], command: str) -> None:
    """Refuse to put these into a public repository, if it would be the first with their restrictions."""
    if not models or not repository.registry.is_public(repository.model):
        return
    restrictions = list(dict.fromkeys(each for terms in models for each in _restrictions_now(terms)))
    for tag in (
        {one.origins: tag for tag, one in repository.offered().items()}.values() if restrictions else ()
    ):
        accepted = {each.lower() for each in _restrictions_as_released(repository.variant(tag).manifest)}
        restrictions = [each for each in restrictions if each.lower() not in accepted]
    if restrictions:
        raise RegistryError(
            f"{repository} is public, and {format_list(restrictions, 4)}. Make the repository private. "
            f"Or, if those terms let you share the model, say so once with `{command}`."
        )
