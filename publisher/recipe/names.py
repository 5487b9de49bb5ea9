"""Which model names and tags are valid: those that are safe as a Hub repository, a git ref and a folder."""

import difflib
import re
from collections.abc import Iterable

from publisher.units import format_list

DEFAULT_ALIAS = "default"
MAX_LENGTH = 96

_SHAPE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}", re.IGNORECASE)
_RELEASE_SUFFIX = re.compile(r"\.r\d+$", re.IGNORECASE)


def name_problem(name: str) -> str | None:
    """Why this cannot name a model or a namespace, or None if it can."""
    if not _SHAPE.fullmatch(name):
        return "use letters, digits, '.', '_' and '-', and start and end with a letter or digit"
    if len(name) > MAX_LENGTH:
        return f"use at most {MAX_LENGTH} characters"
    if ".." in name or "--" in name:
        return "the Hub allows neither '..' nor '--'"
    if name.lower().endswith((".git", ".lock", ".ipynb")):
        return "git and the Hub reserve the endings .git, .lock and .ipynb"
    if _WINDOWS_DEVICE.fullmatch(name):
        return "Windows reserves this name for a device"
    return None


def tag_problem(tag: str) -> str | None:
    """Why this cannot name a variant or an alias, or None if it can."""
    if tag.lower() in ("main", "head"):
        return "git and the front page use this name"
    if _RELEASE_SUFFIX.search(tag):
        return "an ending such as .r3 names a release"
    if _COMMIT.fullmatch(tag):
        return "it would be taken for a commit id"
    return name_problem(tag)


def is_name(name: str) -> bool:
    return name_problem(name) is None


def is_tag(tag: str) -> bool:
    return tag_problem(tag) is None


def choices_hint(given: str, choices: Iterable[str], most: int = 24) -> str:
    """The end of a message about an unknown word: the nearest choice, then the valid ones."""
    valid = list(choices)
    near = difflib.get_close_matches(given[:MAX_LENGTH].lower(), valid, n=1)
    return (f"Did you mean {near[0]}? " if near else "") + f"Choose from: {format_list(valid, most)}."


def token_problem(token: str) -> str | None:
    """Why this cannot be the word that stands for an embedding in a prompt, or None."""
    if not 0 < len(token) <= 100 or not token.isprintable() or token != " ".join(token.split()):
        return "it must be printable text of up to 100 characters, with single spaces inside only"
    return None
