"""The one way a branch changes: read it, decide, commit on what was read, and on a conflict repeat."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import LEDGER, encode
from publisher.artifact.ledger import Ledger
from publisher.artifact.parallel import stop_if_asked
from publisher.artifact.verification import refuse
from publisher.errors import RegistryError
from publisher.registry.interface import Changes, ConflictError, Stored, Upload
from publisher.registry.reference import release_tag
from publisher.registry.repository import Repository, Snapshot
from publisher.registry.transfer import compare_tree

_ATTEMPTS = 30


@dataclass(frozen=True)
class Move:
    message: str
    ledger: Ledger
    changes: Changes


def uploads_of(files: Mapping[str, bytes]) -> dict[str, Upload]:
    return {path: Upload(data, entry_of(data)) for path, data in files.items()}


def reused_files(source: Snapshot, paths: Collection[str]) -> Changes:
    """These files of a commit, for another commit in its repository. Large ones stay where they lie."""
    # The Hub's client would copy a small file by downloading it and committing whatever arrives.
    large = source.repository.registry.large_files(source.repository.model, source.commit).intersection(paths)
    small = [path for path in paths if path not in large]
    read = dict(zip(small, source.repository.registry.each(source.document, small), strict=True))
    return {**uploads_of(read), **dict.fromkeys(sorted(large), Stored(source.commit))}


def attempts(subject: str) -> Iterator[int]:
    """Tries at a contested branch, with pauses of random length that take rivals out of step."""
    for attempt in range(_ATTEMPTS):
        yield attempt
        time.sleep(random.uniform(0, min(0.05 * attempt, 2)))
    raise RegistryError(f"{subject} changed under {_ATTEMPTS} attempts to update it. Run the command again.")


def require_own_branch(repository: Repository, tag: str) -> None:
    """A branch that has the variant's name and someone else's commits is not ours to replace."""
    commit = repository.refs.branches.get(tag)
    if commit and not repository.head(tag) and commit != repository.registry.first_commit(repository.model):
        raise RegistryError(
            f"{repository} has a branch {tag} that publisher did not make. Rename the variant or the branch."
        )


def require_free_name(repository: Repository, tag: str, aliases: Collection[str] | None) -> None:
    """A new variant's name must mean nothing else. `aliases` are about to replace the published ones."""
    if (head := repository.head(tag)) and not head.ledger.retired:
        return
    published = repository.index().aliases
    for alias in published if aliases is None else ():
        if alias.lower() == tag.lower():
            raise RegistryError(
                f"{repository}:{alias} is an alias of {published[alias]}. Remove it from registry.yaml and "
                "publish that, or give the variant another name."
            )
    alike = [other for other in repository.refs.branches if other.lower() == tag.lower() and other != tag]
    for other in repository.offered(alike):
        raise RegistryError(
            f"{repository} offers {other}, from which {tag} differs only in case. Keep that spelling, or "
            f"first run `publisher retire {repository.arguments_for(other)}`."
        )


def settle(repository: Repository, tag: str, *, strict: bool = True) -> Snapshot | None:
    """The branch's head as it is now, with its release tagged.

    Every writer comes through here before it commits, so an untagged release is always at the head. One
    that lacks files is never tagged: that is an error if `strict`, and otherwise the caller's to mend.
    """
    repository.refresh()
    head = repository.head(tag)
    if head and not head.is_tagged and not head.ledger.retired:
        if differences := compare_tree(head):
            refuse(head, differences if strict else ())
            return head
        repository.registry.create_tag(repository.model, release_tag(tag, head.ledger.current), head.commit)
        repository.refresh()
        repository.release(head, head.ledger.current)  # Fails if the tag was there, on other files.
    return head


def move_branch(
    repository: Repository, tag: str, decide: Callable[[Snapshot | None], Move | None]
) -> Snapshot:
    """`decide` sees the head each time and gives None once there is nothing left to do."""
    registry, model = repository.registry, repository.model
    for _ in attempts(f"{repository}:{tag}"):
        stop_if_asked()
        head = settle(repository, tag, strict=False)
        if head is None:
            require_own_branch(repository, tag)
        move = decide(head)
        if move is None:
            assert head is not None
            return head
        if head is None and tag not in repository.refs.branches:
            registry.create_branch(model, tag)
        parent = head.commit if head else registry.first_commit(model)
        changes = {**move.changes, **uploads_of({LEDGER: encode(move.ledger)})}
        try:
            registry.commit(model, tag, parent, changes, move.message)
        except ConflictError:
            continue
        if settled := settle(repository, tag):
            return settled
    raise AssertionError("attempts() ends by raising")
