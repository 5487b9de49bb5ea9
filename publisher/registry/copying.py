"""Copying releases between registries, with their digests and signatures."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from publisher import events
from publisher.artifact.documents import CARD, LEDGER
from publisher.artifact.equal_files import paths_by_content
from publisher.artifact.ledger import NAMESPACE_MARK
from publisher.artifact.signing import RequiredSigner
from publisher.artifact.terms import Terms
from publisher.artifact.verification import refuse, unsafe_graphs
from publisher.cache import cache_area, entry_lock, key_of
from publisher.cache_leases import Lease, hold
from publisher.errors import RecipeError, VerificationError
from publisher.registry.branch import require_free_name
from publisher.registry.overview import update_overview
from publisher.registry.reference import Destination, open_registry, release_tag
from publisher.registry.releases import Offer, release
from publisher.registry.repository import Repository, Snapshot, locate
from publisher.registry.transfer import compare_tree, fetch, stream_of
from publisher.registry.visibility import require_choice


@dataclass(frozen=True)
class Copied:
    source: str
    destination: str
    digest: str
    status: Literal["copied", "unchanged", "planned"]


def copy(
    ref: str,
    *,
    to: Destination,
    source: Destination | None = None,
    everything: bool = False,
    public: bool = False,
    signer: RequiredSigner | None = None,
    dry_run: bool = False,
) -> list[Copied]:
    """Make the release its variant's current one in `to`. `everything` takes all variants and aliases."""
    origin, reference = locate(ref, source)
    mirror = Repository(open_registry(to), origin.model)
    if mirror.registry.location == origin.registry.location:
        raise RecipeError(
            f"{origin} is in {origin.registry.location} already. `publisher rollback` moves a tag."
        )
    if everything and str(reference) != reference.model:
        raise RecipeError(f"--all copies every variant, so name the model alone: {origin}.")
    snapshots = origin.variants() if everything and origin.require_offered() else [origin.resolve(reference)]
    if everything:
        snapshots = _offered_by_both(snapshots, origin, mirror)
    for snapshot in snapshots:
        snapshot.require_own_name()
        require_free_name(mirror, snapshot.tag, None)
        if signer:
            signer.check(snapshot.documents(), snapshot)
    if not public:
        terms = [Terms.of(one.manifest) for one in snapshots if _foreseen(one, mirror).status == "planned"]
        require_choice(mirror, terms, "publisher copy --public")
    if dry_run:
        return [_foreseen(snapshot, mirror) for snapshot in snapshots]
    mirror.registry.prepare(mirror.model, public)
    copied = [_copy_release(snapshot, mirror) for snapshot in snapshots]
    aliases = mirror.index().aliases | origin.index().aliases if everything else None
    frame = None
    # A release can be copied whatever has become of its repository's main branch.
    with suppress(VerificationError):
        frame = origin.index().frame if everything or mirror.index().frame is None else None
    update_overview(mirror, aliases, card=frame)
    return copied


def _offered_by_both(snapshots: list[Snapshot], origin: Repository, mirror: Repository) -> list[Snapshot]:
    """A copy of everything retires nothing and revives nothing. It tells where the two differ."""
    there = mirror.listing()
    for tag, listed in origin.listing().items():
        if tag in there and there[tag].summary and not listed.summary:
            command = f"publisher retire {mirror.arguments_for(tag)}"
            events.notice(f"{origin}:{tag} is retired, and its copy is still offered. `{command}` ends it.")
        elif tag in there and listed.summary and not there[tag].summary:
            events.notice(f"{tag} is left out: its copy is retired. Copy it by name to offer it again.")
    return [one for one in snapshots if one.tag not in there or there[one.tag].summary]


def _foreseen(source: Snapshot, repository: Repository) -> Copied:
    head, digest = repository.head(source.tag), source.ledger.release.digest
    if head and head.ledger.release.digest == digest and not head.ledger.retired:
        return Copied(str(source), str(head), digest, "unchanged")
    return Copied(str(source), f"{repository}:{source.tag}", digest, "planned")


def _copy_release(source: Snapshot, repository: Repository) -> Copied:
    """Copy one release. Only what the destination's branch lacks is fetched, and kept until it is sent."""
    manifest, documents = source.manifest, source.documents()
    refuse(source, compare_tree(source))
    del documents[LEDGER]
    if (repo_id := repository.registry.repo_id(repository.model)) and source.ledger.portable_card:
        documents[CARD] = source.ledger.portable_card.replace(NAMESPACE_MARK, repo_id.split("/")[0]).encode()
    if (head := repository.head(source.tag)) and head.ledger.signer and not source.ledger.signer:
        events.notice(f"{source} is not signed, so pulls that require a signer will refuse its copy.")

    folder = cache_area("copies") / key_of(repository.registry.location, repository.model, source.tag)
    files = folder / manifest.digest.removeprefix("sha256:")

    origin = source.repository
    local = {path: origin.registry.local_file(origin.model, source.commit, path) for path in source.files}
    # From folder to folder, a file is verified as it is written, and needs no place in the cache.
    in_place = {path: file for path, file in local.items() if file and not repo_id}

    def contents(paths: Collection[str]) -> Mapping[str, Path]:
        if in_place:
            refuse(source, unsafe_graphs({path: in_place[path] for path in paths}, manifest))
            return in_place
        # Equal files are fetched once, and that one file is offered for each of their paths.
        groups = paths_by_content({path: source.files[path] for path in paths})
        fetched = {path: files / equal[0] for equal in groups.values() for path in equal}
        if paths:
            fetch(source, {equal[0]: entry for entry, equal in groups.items()}, stream_of(source), files, {})
            refuse(source, unsafe_graphs(fetched, manifest))
        return fetched

    ledger, unverified = source.ledger, str(source) if in_place else None
    offer = Offer(
        manifest, documents, contents, ledger.signer, ledger.inputs, ledger.portable_card, unverified
    )
    with Lease() as lease, lease.collecting():
        hold(folder)
        with entry_lock(folder):
            files.mkdir(parents=True, exist_ok=True)
            effect, made = release(repository, offer, copy_of=source.ledger.current)
            shutil.rmtree(folder)
    name = f"{repository}:{release_tag(source.tag, made.number)}"
    return Copied(str(source), name, made.digest, "copied" if effect == "released" else "unchanged")
