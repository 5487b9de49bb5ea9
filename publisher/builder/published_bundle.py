"""A published variant's files on this machine, so that it can draw without being built again."""

from pathlib import Path

from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import has_content
from publisher.artifact.disk import is_real_file
from publisher.artifact.manifest import FileEntry
from publisher.artifact.verification import refuse, unsafe_graphs
from publisher.builder.store import ComponentStore
from publisher.cache import cache_area, entry_lock, key_of
from publisher.cache_leases import hold
from publisher.registry.repository import Snapshot
from publisher.registry.transfer import fetch, stream_of


def _built_here(files: dict[str, FileEntry]) -> dict[str, Path] | None:
    """One component's graph and weights, if the cache still has them."""
    for folder in ComponentStore.in_cache().root.iterdir():
        places = {path: folder / Path(path).name for path in files}
        if all(map(is_real_file, places.values())) and all(has_content(places[p], files[p]) for p in files):
            hold(folder)
            return places
    return None


def published_bundle(snapshot: Snapshot) -> Bundle:
    """Without the card's pictures."""
    manifest, places = snapshot.manifest, dict[str, Path]()
    graphs = {
        name: {
            path: entry
            for path, entry in manifest.files.items()
            if path.startswith(f"{name}/") and path != f"{name}/config.json"
        }
        for name in manifest.components
    }
    for files in graphs.values():
        places |= _built_here(files) or {}
    entry = cache_area("copies") / key_of(snapshot.repository.registry.location, str(snapshot), "samples")
    folder = entry / manifest.digest.removeprefix("sha256:")
    lacking = {path: each for path, each in manifest.files.items() if path not in places}
    hold(entry)
    with entry_lock(entry):
        folder.mkdir(parents=True, exist_ok=True)
        fetch(snapshot, lacking, stream_of(snapshot), folder, {})
    places |= {path: folder / path for path in lacking}
    refuse(snapshot, unsafe_graphs(places, manifest))
    large = {path for files in graphs.values() for path in files}
    return Bundle(manifest, {path: at if path in large else at.read_bytes() for path, at in places.items()})
