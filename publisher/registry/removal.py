"""Ending a variant, and forgetting old releases."""

from collections.abc import Collection
from datetime import UTC, datetime

from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import CARD, LEDGER
from publisher.artifact.ledger import Release, Retirement
from publisher.errors import RegistryError
from publisher.registry.branch import Move, move_branch, uploads_of
from publisher.registry.overview import update_overview
from publisher.registry.reference import release_tag
from publisher.registry.repository import Repository, Snapshot
from publisher.registry.transfer import ATTRIBUTES


def require_replacement(head: Snapshot, replacement: str | None) -> str | None:
    """The tag of the variant that is named to take this one's place."""
    tag = replacement and head.repository.variant(replacement).tag
    if tag == head.tag:
        raise RegistryError(f"{head.repository}:{tag} cannot replace itself.")
    return tag


def retire(repository: Repository, tag: str, replacement: str | None) -> None:
    """Stop offering a variant. Its branch loses its files, and its releases keep theirs."""
    registry, model = repository.registry, repository.model

    def decide(head: Snapshot | None) -> Move | None:
        if head is None or (head.ledger.retired and replacement in (None, head.ledger.retired.replacement)):
            return None
        advice = f"`{replacement}` replaces it." if replacement else "The main branch lists the others."
        card = f"# {model}:{tag}\n\nThis variant is retired. {advice}\n".encode()
        when = head.ledger.retired.when if head.ledger.retired else datetime.now(UTC).replace(microsecond=0)
        changes = {
            "retired": Retirement(when=when, replacement=replacement),
            "documents": {CARD: entry_of(card)},
        }
        ledger = head.ledger.model_copy(update=changes | {"portable_card": ""})
        stale = registry.tree(model, head.commit).keys() - {LEDGER, ATTRIBUTES}
        return Move(f"Retire {tag}", ledger, {**dict.fromkeys(sorted(stale)), **uploads_of({CARD: card})})

    registry.prepare(model, public=False)
    move_branch(repository, tag, decide)
    published = repository.index().aliases
    moved = {alias: replacement for alias in published if replacement and published[alias] == tag}
    update_overview(repository, published | moved if moved else None)


def expendable(head: Snapshot, keep: int) -> list[Release]:
    """All but the newest `keep` releases and the current one, which is all that a tag or an alias needs.

    A retired variant keeps none.
    """
    tags = head.repository.refs.tags
    kept = [one for one in head.ledger.releases if not one.removed]
    spared = set() if head.ledger.retired else {head.ledger.release, *kept[max(0, len(kept) - keep) :]}
    return [
        one
        for one in head.ledger.releases
        if one not in spared and (not one.removed or release_tag(head.tag, one.number) in tags)
    ]


def remove_releases(repository: Repository, tag: str, numbers: Collection[int]) -> None:
    """The history is marked first, so that no rollback can reach for a release while its tag goes."""

    def decide(head: Snapshot | None) -> Move | None:
        if head is None:
            return None
        doomed = set(numbers) - (set() if head.ledger.retired else {head.ledger.current})
        releases = tuple(
            one.model_copy(update={"removed": True}) if one.number in doomed else one
            for one in head.ledger.releases
        )
        ledger = head.ledger.model_copy(update={"releases": releases})
        return None if ledger == head.ledger else Move(f"Remove old releases of {tag}", ledger, {})

    for one in move_branch(repository, tag, decide).ledger.releases:
        if one.removed and release_tag(tag, one.number) in repository.refs.tags:
            repository.registry.delete_tag(repository.model, release_tag(tag, one.number))
