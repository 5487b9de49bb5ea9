"""Finds the files of an artifact that have equal content, which is stored, sent and fetched once."""

from collections.abc import Iterable, Mapping

from publisher.artifact.manifest import FileEntry


def paths_by_content(files: Mapping[str, FileEntry]) -> dict[FileEntry, list[str]]:
    """Group the paths by their content. Each group is sorted."""
    groups: dict[FileEntry, list[str]] = {}
    for path in sorted(files):
        groups.setdefault(files[path], []).append(path)
    return groups


def distinct_size(entries: Iterable[FileEntry]) -> int:
    """Count the bytes that a transfer of these files takes, with equal ones counted once."""
    return sum(entry.size for entry in set(entries))
