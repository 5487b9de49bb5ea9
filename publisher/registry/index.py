"""publisher.json on a repository's main branch: its aliases, a line for each variant, and what is ours."""

import contextlib

from pydantic import Field, ValidationError, field_validator

from publisher.artifact.manifest import FORMAT_VERSION, FileEntry, Record
from publisher.artifact.summary import Frame, Summary

INDEX = "publisher.json"


class Listed(Record):
    """What a variant's branch holds at one commit. `summary` is None for a variant that is retired."""

    commit: str
    summary: Summary | None


class Placed(Record):
    """A file that publisher put on main. `content_id` is the registry's own name for its content."""

    entry: FileEntry
    content_id: str | None = None


class Served(Record):
    """The variant whose files main holds, as of `commit`. `files` are those that publisher put there."""

    tag: str
    commit: str
    files: dict[str, Placed]


class Index(Record):
    """`overview` is the SHA-256 of the card that publisher last wrote on main.

    `variants` spares a reader the branches that have not moved since.
    """

    format_version: int = FORMAT_VERSION
    aliases: dict[str, str] = Field(default_factory=dict)
    overview: str | None = None
    frame: Frame | None = None
    served: Served | None = None
    variants: dict[str, Listed] = Field(default_factory=dict)

    @field_validator("variants", mode="before")
    @classmethod
    def _those_understood(cls, variants: object) -> dict[str, Listed]:
        """Drop the lines that cannot be read. Their variants are then read from their branches."""
        understood = {}
        for tag, entry in variants.items() if isinstance(variants, dict) else ():
            with contextlib.suppress(ValidationError):
                understood[tag] = Listed.model_validate(entry)
        return understood
