"""Reading one model's repository: its variants, releases and aliases. All that is read is untrusted."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import Field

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
from publisher.artifact.manifest import FORMAT_VERSION, FileEntry, Manifest, Record
from publisher.errors import RegistryError, VerificationError
from publisher.recipe.names import DEFAULT_ALIAS, choices_hint, is_tag
from publisher.registry.interface import MAIN, GatedError, MissingFileError, Refs, Registry
from publisher.registry.reference import Destination, Reference, registry_of, release_tag

INDEX = "publisher.json"


class Index(Record):
    """publisher.json on main. `overview` is the SHA-256 of the card that publisher last wrote there."""

    format_version: int = FORMAT_VERSION
    aliases: dict[str, str] = Field(default_factory=dict)
    overview: str | None = None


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
        self._snapshots: dict[tuple[str, str], Snapshot] = {}

    def __str__(self) -> str:
        return self.registry.repo_id(self.model) or self.model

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
            raise RegistryError(f"{self}:{name} {fate}. The releases are: {kept}.")
        if number == head.ledger.current and not head.is_tagged:
            return head
        found = self._snapshot(head.tag, self.refs.tags.get(name))
        if found is None or (found.ledger.current, found.ledger.release.digest) != (number, listed.digest):
            raise VerificationError(f"The tag {name} of {self} has been deleted, or moved to other files.")
        return found

    def variants(self) -> list[Snapshot]:
        return variants_of([self])

    def index(self) -> Index:
        data = self.read(self.refs.branches[MAIN], INDEX) if MAIN in self.refs.branches else None
        return Index() if data is None else decode(Index, data, f"{INDEX} of {self}")

    def require_variants(self) -> list[Snapshot]:
        if variants := self.variants():
            return variants
        if self.refs.branches:
            raise RegistryError(f"{self} in {self.registry.location} has no published variant.")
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

    def variant(self, name: str | None) -> Snapshot:
        """By tag or alias; with neither, the `default` alias or the only variant."""
        if name and (head := self.head(name)):
            return head
        aliases = self.index().aliases
        target = aliases.get(name or DEFAULT_ALIAS)
        if target and (head := self.head(target)):
            return head
        variants = self.require_variants()
        alike = [head for head in variants if name is None or head.tag.lower() == name.lower()]
        if len(alike) == 1:
            return alike[0]
        hint = choices_hint(name or "", [*(head.tag for head in variants), *aliases])
        problem = (
            f"has no variant {name}." if name else "has no default variant: add :TAG, or pull with --auto."
        )
        raise RegistryError(f"{self} {problem} {hint}")

    def resolve(self, reference: Reference) -> Snapshot:
        if reference.digest and reference.number is None:
            heads = [self.variant(reference.tag)] if reference.tag else self.require_variants()
            found = self._by_digest(heads, reference.digest)
        else:
            found = self.variant(reference.tag)
            if reference.number is not None:
                found = self.release(found, reference.number)
        if reference.digest not in (None, found.ledger.release.digest):
            raise VerificationError(
                f"{found} has the digest {found.ledger.release.digest}, not {reference.digest}."
            )
        return found

    def _by_digest(self, heads: list[Snapshot], digest: str) -> Snapshot:
        for head in heads:
            if head.ledger.release.digest == digest:
                return head
        alike = [(head, one) for head in heads for one in head.ledger.releases if one.digest == digest]
        if not alike:
            raise RegistryError(
                f"{self} has no such release of {', '.join(one.tag for one in heads)}: {digest}."
            )
        head, release = max(alike, key=lambda pair: (not pair[1].removed, pair[1].number))
        return self.release(head, release.number)


def variants_of(repositories: Iterable[Repository]) -> list[Snapshot]:
    """The head of each variant, with its manifest read. One that cannot be read is reported and left out."""

    def read(place: tuple[Repository, str]) -> Snapshot | None:
        try:
            head = place[0].head(place[1])
            return head if head and head.manifest else None
        except (VerificationError, GatedError) as error:
            events.notice(str(error))
            return None

    places = [(one, tag) for one in repositories for tag in sorted(one.refs.branches) if is_tag(tag)]
    return [head for head in places[0][0].registry.each(read, places) if head] if places else []


def locate(text: str, source: Destination | None) -> tuple[Repository, Reference]:
    reference = Reference.parse(text)
    return Repository(registry_of(reference, source), reference.model), replace(reference, namespace=None)


def find(text: str, source: Destination | None) -> Snapshot:
    repository, reference = locate(text, source)
    return repository.resolve(reference)
