"""Moving variants back to earlier releases."""

from fnmatch import fnmatchcase

from publisher import events
from publisher.artifact.verification import refuse
from publisher.errors import RegistryError
from publisher.recipe.names import choices_hint
from publisher.registry.branch import Move, move_branch, reused_files
from publisher.registry.releases import files_to_change
from publisher.registry.repository import Repository, Snapshot
from publisher.registry.transfer import compare_tree


def release_before(snapshot: Snapshot) -> Snapshot:
    head = snapshot.repository.variant(snapshot.tag, pinned=True)
    if not (earlier := _earlier(head, snapshot.ledger.current)):
        raise RegistryError(f"There is no release before {snapshot}.")
    return head.repository.release(head, max(earlier))


def _earlier(head: Snapshot, number: int | None = None) -> list[int]:
    """The releases before this one, or before the current one."""
    number = number or head.ledger.current
    return [one.number for one in head.ledger.releases if one.number < number and not one.removed]


def _is_unfinished(heads: list[Snapshot]) -> bool:
    """Whether a rollback moved these variants and then stopped short of the overview, which comes last."""
    listed = heads[0].repository.index().variants
    unlisted = [head for head in heads if head.tag in listed and listed[head.tag].commit != head.commit]
    if is_unfinished := bool(unlisted) and all(head.ledger.withdrawn for head in heads):
        events.notice("This finishes the last rollback. Run the command again to step further back.")
    return is_unfinished


def step_back(head: Snapshot) -> Snapshot:
    """The release that a rollback of the variant goes to."""
    return (
        head.repository.release(head, head.ledger.current) if _is_unfinished([head]) else release_before(head)
    )


def releases_before(repository: Repository, pattern: str) -> list[Snapshot]:
    """The release before the current one, for each variant that matches and has one.

    Variants that are already further back than the others wait, so that a run can be repeated after a fault.
    """
    offered = repository.require_offered()
    tags = [tag for tag in offered if fnmatchcase(tag.lower(), pattern.lower())]
    if not tags:
        raise RegistryError(f"{repository} has no variant {pattern}. {choices_hint(pattern, offered)}")
    heads = repository.registry.each(repository.variant, tags)
    steps_back = {head.tag: len(head.ledger.withdrawn) for head in heads if _earlier(head)}
    if not steps_back and _is_unfinished([head for head in heads if head.ledger.withdrawn] or heads):
        return []
    if not steps_back:
        raise RegistryError(f"None of these has an earlier release: {', '.join(tags)}.")
    moving = [head for head in heads if steps_back.get(head.tag) == min(steps_back.values())]
    for head in (head for head in heads if head not in moving):
        why = "it has been rolled back already" if _earlier(head) else "it has no earlier release"
        events.notice(f"{repository}:{head.tag} stays at r{head.ledger.current}: {why}.")
    return [] if _is_unfinished(moving) else repository.registry.each(release_before, moving)


def roll_back(target: Snapshot) -> None:
    """Move the tag to an existing release. Large files are reused where they lie."""
    repository, number = target.repository, target.ledger.current
    refuse(target, compare_tree(target))

    def decide(head: Snapshot | None) -> Move | None:
        if head is None or (head.ledger.current == number and not head.ledger.retired):
            return None
        repository.release(head, number)  # Fails if it has been removed meanwhile.
        if head.ledger.signer and not target.ledger.signer:
            events.notice(f"{target} is not signed, so pulls that require a signer will refuse it.")
        lacking, stale = files_to_change(
            repository, head, target.manifest, target.ledger.documents, repair=False
        )
        restored = reused_files(target, sorted({*lacking, *target.ledger.documents}))
        ledger = target.ledger.model_copy(update={"releases": head.ledger.releases})
        return Move(f"Roll {target.tag} back to r{number}", ledger, {**restored, **dict.fromkeys(stale)})

    repository.registry.prepare(repository.model, public=False)
    move_branch(repository, target.tag, decide)
