"""release.json: a variant's history. It moves in the same commit as the files, so the two never disagree."""

from typing import Annotated, Self

from pydantic import AwareDatetime, Field, model_validator

from publisher.artifact.documents import CARD, CHECKSUMS, MANIFEST, SIGNATURE
from publisher.artifact.manifest import FORMAT_VERSION, FileEntry, Record

NAMESPACE_MARK = "xNAMESPACEx"


class Release(Record):
    """`build_keys` are the keys that are known to give this digest."""

    number: Annotated[int, Field(ge=1, lt=10**9)]
    digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
    size: Annotated[int, Field(ge=0, lt=2**63)]
    created: AwareDatetime
    build_keys: tuple[str, ...]
    removed: bool = False

    @property
    def short_digest(self) -> str:
        return self.digest.removeprefix("sha256:")[:12]

    @property
    def when(self) -> str:
        return f"{self.created:%Y-%m-%d %H:%M}"


class Retirement(Record):
    """`replacement` is the variant that the maintainer named in its place, if any."""

    when: AwareDatetime
    replacement: str | None = None


class Ledger(Record):
    """`documents` are the files beside the payload, whose hashes no manifest can hold.

    `inputs` has a hash of each part of the build key, to tell later which of them changed.
    `portable_card` is the card with `NAMESPACE_MARK` for the namespace, from which a copy gets its own.
    The branch of a `retired` variant holds this and a card, and `current` is the last release that it gave.
    """

    format_version: int = FORMAT_VERSION
    current: int
    releases: tuple[Release, ...]
    documents: dict[str, FileEntry]
    signer: str | None = None
    inputs: dict[str, str] = Field(default_factory=dict)
    portable_card: str = ""
    retired: Retirement | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.find(self.current) is None:
            raise ValueError("the current release is not among the releases")
        if self.release.removed and not self.retired:
            raise ValueError("the current release is marked as removed")
        # The ledger is not signed, so it must have no say about the files that the manifest lists.
        if self.documents.keys() - {MANIFEST, CHECKSUMS, CARD, SIGNATURE}:
            raise ValueError("it lists other files than an artifact's documents")
        return self

    def find(self, number: int) -> Release | None:
        return next((release for release in self.releases if release.number == number), None)

    @property
    def release(self) -> Release:
        return next(release for release in self.releases if release.number == self.current)

    @property
    def withdrawn(self) -> tuple[Release, ...]:
        """The releases that a rollback stepped back from."""
        return tuple(release for release in self.releases if release.number > self.current)
