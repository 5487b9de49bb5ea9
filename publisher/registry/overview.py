"""What `main` holds: the overview card and the aliases. Any run can bring them up to date."""

import contextlib
from collections.abc import Mapping

from publisher import events
from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import CARD, encode
from publisher.artifact.manifest import Manifest
from publisher.errors import RegistryError
from publisher.registry.branch import attempts, uploads_of
from publisher.registry.index import INDEX
from publisher.registry.interface import MAIN, ConflictError
from publisher.registry.repository import Repository


def update_overview(
    repository: Repository,
    aliases: Mapping[str, str] | None = None,
    *,
    replace_card: bool = False,
    dry_run: bool = False,
) -> bool:
    """Whether anything changed. `aliases` replaces the published ones; None keeps them."""
    changed = False
    for _ in attempts(f"The overview of {repository}"):
        files = _outdated(repository, aliases, replace_card, quiet=changed)
        if not files or dry_run:
            break
        changed = True
        with contextlib.suppress(ConflictError):
            parent = repository.refs.branches[MAIN]
            repository.registry.commit(
                repository.model, MAIN, parent, uploads_of(files), "Update the overview"
            )
        # Even after a success: a variant may have been released since the view that this card shows.
        repository.refresh()
    offered = {tag.lower(): tag for tag in repository.offered()} if aliases else {}
    for alias, target in (aliases or {}).items():
        if tag := offered.get(alias.lower()):
            raise RegistryError(
                f"The alias {alias} is not set, because {repository} still offers a variant of that name. "
                f"Run `publisher retire {repository.arguments_for(tag)} --replaced-by {target}`, "
                "or rename the alias."
            )
    return changed or bool(files)


def _outdated(
    repository: Repository, aliases: Mapping[str, str] | None, replace_card: bool, quiet: bool
) -> dict[str, bytes]:
    listing = repository.listing()
    if not listing:
        return {}
    offered, index = {tag: one.summary for tag, one in listing.items() if one.summary}, repository.index()
    wanted = index.aliases if aliases is None else aliases
    # An alias stays where it is until its new variant is published.
    targets = {
        alias: tag if tag in offered else index.aliases.get(alias, "") for alias, tag in wanted.items()
    }
    taken = {tag.lower() for tag in offered}
    live = {
        alias: tag
        for alias, tag in sorted(targets.items())
        if tag in repository.refs.branches and alias.lower() not in taken
    }

    from publisher.artifact.card import (
        render_overview,
    )  # Jinja is slow to import, and a plan may not need it.

    def manifest_of(tag: str) -> Manifest:
        return repository.variant(tag).manifest

    repo_id = repository.registry.repo_id(repository.model)
    card = render_overview(offered.values(), manifest_of, repo_id, live).encode()
    present = repository.read(repository.refs.branches[MAIN], CARD)
    files, overview = {}, index.overview
    if replace_card or present is None or entry_of(present).sha256 == index.overview:
        overview = entry_of(card).sha256
        if present != card:
            files[CARD] = card
    elif not quiet:
        events.notice(
            f"{repository} has a card of its own on main, which is kept; --replace-card replaces it."
        )
    updated = index.model_copy(update={"aliases": live, "overview": overview, "variants": listing})
    if updated != index:
        files[INDEX] = encode(updated)
    return files
