"""An artifact that is built and not yet anywhere."""

from dataclasses import dataclass, field
from pathlib import Path

from publisher.artifact.manifest import Manifest
from publisher.cache_leases import Lease


@dataclass(frozen=True)
class Bundle:
    """`contents` gives each of the manifest's `files` and `card_files`: a file in the cache, or its bytes.

    `lease` keeps those files in the cache.
    """

    manifest: Manifest
    contents: dict[str, Path | bytes]
    lease: Lease = field(default_factory=Lease)
