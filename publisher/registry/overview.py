"""What `main` holds: the front page, the aliases and one variant's files. Any run can update them."""

import contextlib
from collections.abc import Collection, Mapping

from publisher import events
from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import CARD, encode
from publisher.artifact.manifest import Manifest
from publisher.artifact.summary import Frame
from publisher.errors import RegistryError, VerificationError
from publisher.recipe.names import DEFAULT_ALIAS
from publisher.recipe.spec import Card
from publisher.registry.branch import attempts, uploads_of
from publisher.registry.index import INDEX
from publisher.registry.interface import MAIN, Changes, ConflictError
from publisher.registry.repository import Repository
from publisher.registry.serving import COUNTED_FILE, Serving, featured_variant, serve


def update_overview(
    repository: Repository,
    aliases: Mapping[str, str] | None = None,
    *,
    card: Card | Frame | None = None,
    replace_card: bool = False,
    dry_run: bool = False,
) -> bool:
    """Whether anything changed. `aliases` and `card` replace the published ones; None keeps them."""
    changed = False
    for _ in attempts(f"The overview of {repository}"):
        files = _outdated(repository, aliases, card, replace_card, quiet=changed)
        if not files or dry_run:
            break
        changed = True
        with contextlib.suppress(ConflictError):
            parent = repository.refs.branches[MAIN]
            repository.registry.commit(repository.model, MAIN, parent, files, "Update the overview")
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


def files_on_main(repository: Repository) -> tuple[str, ...]:
    """Those that an update may write, for a dry run."""
    on_hub = repository.registry.repo_id(repository.model)
    return (
        CARD,
        INDEX,
        *([COUNTED_FILE, "* (if the default variant's files are not on main yet)"] if on_hub else []),
    )


def _live_aliases(
    repository: Repository, aliases: Mapping[str, str] | None, offered: Collection[str]
) -> dict[str, str]:
    published = repository.index().aliases
    # An alias stays where it is until its new variant is published.
    targets = {
        alias: tag if tag in offered else published.get(alias, "")
        for alias, tag in (published if aliases is None else aliases).items()
    }
    taken = {tag.lower() for tag in offered}
    return {
        alias: tag
        for alias, tag in sorted(targets.items())
        if tag in repository.refs.branches and alias.lower() not in taken
    }


def _serving(repository: Repository, featured: str | None) -> Serving:
    """A folder registry is read by publisher alone, and serves nothing."""
    if repository.registry.repo_id(repository.model) is None:
        return Serving(None)
    try:
        return serve(repository, repository.variant(featured) if featured else None)
    except VerificationError as error:
        return Serving(repository.index().served, obstacle=str(error))


def _outdated(
    repository: Repository,
    aliases: Mapping[str, str] | None,
    card: Card | Frame | None,
    replace_card: bool,
    quiet: bool,
) -> Changes:
    listing = repository.listing()
    if not listing:
        return {}
    # Jinja is slow to import, and a plan may not need it.
    from publisher.artifact.front_page import FrontPage, frame_of

    def manifest_of(tag: str) -> Manifest:
        return repository.variant(tag).manifest

    offered, index = {tag: one.summary for tag, one in listing.items() if one.summary}, repository.index()
    live, repo_id = _live_aliases(repository, aliases, offered), repository.registry.repo_id(repository.model)
    featured = featured_variant(offered, live.get(DEFAULT_ALIAS), index.served) if offered else None
    serving, frame, page = _serving(repository, featured), index.frame, b"No variant is offered here.\n"
    if serving.obstacle and not quiet:
        events.notice(f"{repository} does not serve {featured} on main: {serving.obstacle}")
    if featured:
        given = card or frame or Card()
        frame = (
            given
            if isinstance(given, Frame)
            else frame_of(given, manifest_of(featured), on_hub=bool(repo_id))
        )
        is_served = serving.served is not None and not serving.obstacle
        page = (
            FrontPage(offered.values(), manifest_of, repo_id, live, featured, is_served)
            .render(frame)
            .encode()
        )

    present = repository.read(repository.refs.branches[MAIN], CARD)
    files, overview = {}, index.overview
    if replace_card or present is None or entry_of(present).sha256 == index.overview:
        overview = entry_of(page).sha256
        if present != page:
            files[CARD] = page
    elif not quiet:
        events.notice(
            f"{repository} has a card of its own on main, which is kept; --replace-card replaces it."
        )
    update = {"aliases": live, "overview": overview, "variants": listing}
    updated = index.model_copy(update=update | {"frame": frame, "served": serving.served})
    if updated != index:
        files[INDEX] = encode(updated)
    return {**serving.changes, **uploads_of(files)}
