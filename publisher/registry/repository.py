"""Reading one model's repository: its variants, releases and aliases. All that is read is untrusted."""

import contextlib
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from publisher import events
from publisher.artifact.checksums import entry_of, sha256sums
from publisher.artifact.documents import (
    CARD,
    CHECKSUMS,
    DOCUMENTS,
    LEDGER,
    MANIFEST,
    MAX_DOCUMENT_SIZE,
    SIGNATURE,
    decode,
    parse_manifest,
)
from publisher.artifact.ledger import Ledger
from publisher.artifact.manifest import FileEntry, Manifest
from publisher.artifact.summary import Summary
from publisher.errors import RegistryError, VerificationError
from publisher.recipe.names import DEFAULT_ALIAS, choices_hint, is_tag
from publisher.registry.index import INDEX, Index, Listed
from publisher.registry.interface import MAIN, GatedError, MissingFileError, Refs, Registry
from publisher.registry.reference import Destination, Reference, registry_of, release_tag


@dataclass(frozen=True)
class Snapshot:
    """A variant at one commit, which cannot change under a reader."""

    repository: "Repository"
    tag: str
    commit: str
    ledger: Ledger

    def __str__(self) -> str:
        return f"{self.repository}:{release_tag(self.tag, self.ledger.current)}"

    @property
    def is_tagged(self) -> bool:
        return release_tag(self.tag, self.ledger.current) in self.repository.refs.tags

    def document(self, name: str) -> bytes:
        """Verified. A file of the payload will do too, if it is as small as a document."""
        expected = self.ledger.documents.get(name) if name in DOCUMENTS else self.files.get(name)
        # Twice, since one wrong answer may be the network's doing.
        for fresh in (False, True):
            data = self.repository.read(self.commit, name, fresh)
            if data is not None and entry_of(data) == expected:
                return data
        raise VerificationError(
            f"{name} of {self} is missing, or is not the one that was published. "
            "Its maintainer can restore it with `publish --rebuild`."
        )

    @cached_property
    def manifest(self) -> Manifest:
        manifest = parse_manifest(self.document(MANIFEST))
        if manifest.digest != self.ledger.release.digest:
            raise VerificationError(f"The manifest of {self} has another digest than its release.")
        return manifest

    @property
    def files(self) -> dict[str, FileEntry]:
        return self.manifest.files | self.manifest.card_files

    def documents(self) -> dict[str, bytes]:
        """Every file beside the manifest's own."""
        names = [MANIFEST, CARD, *([SIGNATURE] if SIGNATURE in self.ledger.documents else [])]
        documents = dict(zip(names, self.repository.registry.each(self.document, names), strict=True))
        ledger = self.repository.read(self.commit, LEDGER) or b""
        return documents | {CHECKSUMS: sha256sums(self.manifest.files), LEDGER: ledger}

    def require_own_name(self) -> None:
        require_name(self.manifest, self.repository.model, self.tag)


def require_name(manifest: Manifest, model: str, tag: str) -> None:
    """A valid signature on another model or variant must not pass for this one."""
    claimed = f"{manifest.name}:{manifest.tag}"
    if claimed.lower() != f"{model}:{tag}".lower():
        raise VerificationError(f"{model}:{tag} holds the files of {claimed!r}.")


class Repository:
    """A view from the moment of its first use, or of the last `refresh`."""

    def __init__(self, registry: Registry, model: str) -> None:
        self.registry, self.model = registry, model
        self._refs: Refs | None = None
        self._small_files: dict[tuple[str, str], bytes | None] = {}
        self._indexes: dict[str, Index] = {}
        self._snapshots: dict[tuple[str, str], Snapshot] = {}

    def __str__(self) -> str:
        return self.registry.repo_id(self.model) or self.model

    def arguments_for(self, tag: str) -> str:
        """How a suggested command names a variant here, whatever the default registry is."""
        is_folder = self.registry.repo_id(self.model) is None
        return f"{self}:{tag}" + (f" --from {shlex.quote(self.registry.location)}" if is_folder else "")

    def refresh(self) -> Refs:
        self._refs = self.registry.refs(self.model) or Refs({}, {})
        return self._refs

    @property
    def refs(self) -> Refs:
        return self._refs or self.refresh()

    def read(self, commit: str, path: str, fresh: bool = False) -> bytes | None:
        """A small file, or as much of a large one as shows that it is too large."""
        if fresh or (commit, path) not in self._small_files:
            data = bytearray()
            try:
                with contextlib.closing(self.registry.stream(self.model, commit, path)) as chunks:
                    for chunk in chunks:
                        data += chunk
                        if len(data) > MAX_DOCUMENT_SIZE:
                            break
                self._small_files[commit, path] = bytes(data)
            except MissingFileError:
                self._small_files[commit, path] = None
        return self._small_files[commit, path]

    def _snapshot(self, tag: str, commit: str | None) -> Snapshot | None:
        if commit is None or (data := self.read(commit, LEDGER)) is None:
            return None
        if (tag, commit) not in self._snapshots:
            ledger = decode(Ledger, data, f"{LEDGER} of {self}:{tag}")
            self._snapshots[tag, commit] = Snapshot(self, tag, commit, ledger)
        return self._snapshots[tag, commit]

    def head(self, tag: str) -> Snapshot | None:
        """What the moving tag gives now."""
        return self._snapshot(tag, self.refs.branches.get(tag))

    def release(self, head: Snapshot, number: int) -> Snapshot:
        listed, name = head.ledger.find(number), release_tag(head.tag, number)
        if listed is None or listed.removed:
            kept = ", ".join(f"r{release.number}" for release in head.ledger.releases if not release.removed)
            fate = "was removed" if listed else "does not exist"
            others = f"The releases are: {kept}." if kept else self.retirement_of(head)
            raise RegistryError(f"{self}:{name} {fate}. {others}")
        if number == head.ledger.current and not (head.is_tagged or head.ledger.retired):
            return head
        found = self._snapshot(head.tag, self.refs.tags.get(name))
        if found is None or (found.ledger.current, found.ledger.release.digest) != (number, listed.digest):
            raise VerificationError(f"The tag {name} of {self} has been deleted, or moved to other files.")
        return found

    def variants(self) -> list[Snapshot]:
        """The variants that are offered."""
        return variants_of([self])

    def heads(self) -> list[Snapshot]:
        """Those that are retired too."""
        return _heads([(self, tag) for tag in self.variant_branches()])

    def variant_branches(self) -> list[str]:
        """The branches that could be variants."""
        return sorted(filter(is_tag, self.refs.branches))

    def listing(self, tags: Collection[str] | None = None) -> dict[str, Listed]:
        """Each variant in brief, or those among `tags`. It reads only the branches that the index lacks."""
        wanted = [tag for tag in self.variant_branches() if tags is None or tag in tags]
        known = {}
        with contextlib.suppress(VerificationError, GatedError):
            indexed = self.index().variants if wanted else {}
            known = {tag: one for tag, one in indexed.items() if self.refs.branches.get(tag) == one.commit}
        for head in _heads([(self, tag) for tag in wanted if tag not in known]):
            summary = (
                None
                if head.ledger.retired
                else Summary.of(head.manifest).model_copy(update={"tag": head.tag})
            )
            known[head.tag] = Listed(commit=head.commit, summary=summary)
        return {tag: known[tag] for tag in wanted if tag in known}

    def offered(self, tags: Collection[str] | None = None) -> dict[str, Summary]:
        return {tag: one.summary for tag, one in self.listing(tags).items() if one.summary}

    def index(self) -> Index:
        commit = self.refs.branches.get(MAIN)
        if commit is None or (data := self.read(commit, INDEX)) is None:
            return Index()
        if commit not in self._indexes:
            self._indexes[commit] = decode(Index, data, f"{INDEX} of {self}")
        return self._indexes[commit]

    def require_offered(self) -> dict[str, Summary]:
        if offered := self.offered():
            return offered
        self.require_existing()
        raise RegistryError(f"{self} in {self.registry.location} has no published variant.")

    def require_existing(self) -> None:
        if self.refs.branches:
            return
        if self.registry.repo_id(self.model):
            raise RegistryError(
                f"{self} is not on the Hub. If it is private, set HF_TOKEN or run `hf auth login`."
            )
        models = self.registry.models()
        hint = (
            choices_hint(self.model, models)
            if models
            else "Name a registry with --from, or write NAMESPACE/MODEL."
        )
        raise RegistryError(f"There is no {self} in {self.registry.location}. {hint}")

    def variant(self, name: str | None, *, pinned: bool = False) -> Snapshot:
        """By tag or alias; with neither, the `default` alias or the only variant.

        A retired variant answers only for its `pinned` releases, and an alias may then take its name.
        """
        head = self.head(name) if name else None
        if head and (pinned or not head.ledger.retired):
            return head
        aliases = self.index().aliases
        target = aliases.get(name or DEFAULT_ALIAS)
        head = (target and self.head(target)) or head or self._by_likeness(name, aliases)
        if head.ledger.retired and not pinned:
            raise RegistryError(self.retirement_of(head))
        return head

    def _by_likeness(self, name: str | None, aliases: Collection[str]) -> Snapshot:
        offered = self.require_offered()
        alike = [tag for tag in offered if name is None or tag.lower() == name.lower()]
        if len(alike) == 1 and (head := self.head(alike[0])):
            return head
        problem = (
            f"has no variant {name}." if name else "has no default variant: add :TAG, or pull with --auto."
        )
        raise RegistryError(f"{self} {problem} {choices_hint(name or '', [*offered, *aliases])}")

    def retirement_of(self, head: Snapshot) -> str:
        """That the variant is retired, and what to take in its place."""
        assert head.ledger.retired
        offered, successor, passed = self.offered(), head.ledger.retired.replacement, set[str]()
        while successor and successor not in {*offered, *passed}:
            passed.add(successor)
            later = self.head(successor)
            successor = later.ledger.retired.replacement if later and later.ledger.retired else None
        if successor in offered:
            advice = f"{self}:{successor} replaces it."
        else:
            advice = choices_hint(head.tag, offered) if offered else "The model has no other variant."
        last = "" if head.ledger.release.removed else f" Its last release is still there as {head}."
        return f"{self}:{head.tag} was retired on {head.ledger.retired.when:%Y-%m-%d}. {advice}{last}"

    def resolve(self, reference: Reference) -> Snapshot:
        if reference.digest and reference.number is None:
            self.require_existing()
            heads = [self.variant(reference.tag, pinned=True)] if reference.tag else self.heads()
            found = self._by_digest(heads, reference.digest)
        else:
            found = self.variant(reference.tag, pinned=reference.number is not None)
            if reference.number is not None:
                found = self.release(found, reference.number)
        if reference.digest not in (None, found.ledger.release.digest):
            raise VerificationError(
                f"{found} has the digest {found.ledger.release.digest}, not {reference.digest}."
            )
        return found

    def _by_digest(self, heads: list[Snapshot], digest: str) -> Snapshot:
        for head in heads:
            if head.ledger.release.digest == digest and not head.ledger.retired:
                return head
        alike = [(head, one) for head in heads for one in head.ledger.releases if one.digest == digest]
        if not alike:
            raise RegistryError(
                f"{self} has no such release of {', '.join(one.tag for one in heads)}: {digest}."
            )
        head, release = max(alike, key=lambda pair: (not pair[1].removed, pair[1].number))
        return self.release(head, release.number)


def _heads(places: list[tuple[Repository, str]]) -> list[Snapshot]:
    """The head of each branch, with its manifest read. One that cannot be read is reported and left out."""

    def read(place: tuple[Repository, str]) -> Snapshot | None:
        try:
            head = place[0].head(place[1])
            return head if head and (head.ledger.retired or head.manifest) else None
        except (VerificationError, GatedError) as error:
            events.notice(str(error))
            return None

    return [head for head in places[0][0].registry.each(read, places) if head] if places else []


def variants_of(repositories: Iterable[Repository]) -> list[Snapshot]:
    """The head of each variant that is offered."""
    heads = _heads([(one, tag) for one in repositories for tag in one.variant_branches()])
    return [head for head in heads if not head.ledger.retired]


def locate(text: str, source: Destination | None) -> tuple[Repository, Reference]:
    reference = Reference.parse(text)
    return Repository(registry_of(reference, source), reference.model), replace(reference, namespace=None)


def find(text: str, source: Destination | None) -> Snapshot:
    repository, reference = locate(text, source)
    return repository.resolve(reference)
