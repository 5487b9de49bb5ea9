"""How two artifacts differ: in files, in inputs and in tools."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from publisher.artifact.manifest import Manifest


@dataclass(frozen=True)
class Change:
    """`old` or `new` is None where that side has no such thing."""

    name: str
    old: object
    new: object


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Of nested JSON values, by dotted name."""
    before, after = dict(_flat(old)), dict(_flat(new))
    names = sorted(before.keys() | after.keys())
    return [
        Change(name, before.get(name), after.get(name))
        for name in names
        if before.get(name) != after.get(name)
    ]


def _flat(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else key)
    elif value != []:
        yield name, value


def compare_manifests(old: Manifest, new: Manifest) -> dict[str, list[Change]]:
    """The sections `files` (by SHA-256), `inputs` and `tools`."""
    inputs = {"lineage", "variant", "license", "check"}
    return {
        "files": changes_between(*({path: f.sha256 for path, f in one.files.items()} for one in (old, new))),
        "inputs": changes_between(*(one.model_dump(mode="json", include=inputs) for one in (old, new))),
        "tools": changes_between(old.tools, new.tools),
    }
