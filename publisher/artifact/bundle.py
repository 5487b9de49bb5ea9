"""An artifact that is built and not yet anywhere."""

from dataclasses import dataclass
from pathlib import Path

from publisher.artifact.manifest import Manifest


@dataclass(frozen=True)
class Bundle:
    """`contents` gives each of the manifest's `files` and `card_files`: a file in the cache, or its bytes."""

    manifest: Manifest
    contents: dict[str, Path | bytes]
