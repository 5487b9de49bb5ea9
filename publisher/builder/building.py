"""From a recipe to checked artifacts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from publisher.artifact.bundle import Bundle
from publisher.artifact.card import render_card
from publisher.artifact.manifest import Lineage
from publisher.artifact.replacement import replacing, require_replaceable, write_artifact
from publisher.build_key import require_tools
from publisher.builder.published_bundle import published_bundle
from publisher.builder.store import ComponentStore
from publisher.cache import Staleness, cache_root
from publisher.cache_entries import size_limit, trim
from publisher.cache_leases import Lease, hold
from publisher.errors import BuildError, PublisherError
from publisher.recipe.loader import load_recipe, select_variants
from publisher.recipe.spec import CheckLevel, Recipe
from publisher.registry.repository import Snapshot
from publisher.sources.locations import pinning

if TYPE_CHECKING:
    from publisher.builder.bundling import Bundler
    from publisher.sources.changes.draft import Draft
    from publisher.sources.formats.onnx_pipeline import ExportedGraph


@contextmanager
def _bundler(
    recipe: Recipe, tags: Sequence[str], lineage: Lineage, check: CheckLevel, rebuild: bool
) -> Iterator["Bundler"]:
    """The recipe's inputs stay in the cache for as long as it is open."""
    require_tools(recipe, tags)
    size_limit()  # A wrong one is refused before the build.
    from publisher.builder.bundling import Bundler
    from publisher.sources.opening import open_checkpoint

    is_stale = Staleness(rebuild)

    def read_back(draft: "Draft", graphs: "Mapping[str, ExportedGraph]") -> "Draft":
        # Only an export pays for these imports.
        from publisher.builder.exports.reading_back import with_weights_read_back

        return with_weights_read_back(recipe, draft, graphs, is_stale)

    with Lease() as named, ExitStack() as stack:
        with named.collecting():
            cache = cache_root().resolve()
            for file in pinning.local_files(recipe):
                if file.is_relative_to(cache):
                    hold(cache.joinpath(*file.relative_to(cache).parts[:2]))
        # In the end what was fetched may go too. A path that the recipe names could not be fetched again.
        stack.callback(trim)
        with stack.enter_context(Lease()).collecting():
            checkpoint = open_checkpoint(recipe, lineage, read_back)
        yield Bundler(recipe, lineage, checkpoint, check, is_stale)


def build_bundles(
    recipe: Recipe,
    tags: Sequence[str],
    lineage: Lineage,
    *,
    check: CheckLevel = "quick",
    rebuild: bool = False,
    to_redraw: Mapping[str, Snapshot] | None = None,
) -> Iterator[tuple[str, Bundle | PublisherError]]:
    """One variant at a time, so that each can be published and freed before the next takes disk space.

    A bundle's files are there until it is given to `finish`, or the iteration ends. The variants in
    `to_redraw` keep their published graphs, and get new samples.
    """
    with _bundler(recipe, tags, lineage, check, rebuild) as bundler, ExitStack() as leases:
        for tag in tags:
            lease = leases.enter_context(Lease())
            try:
                with lease.collecting():
                    published, store = (to_redraw or {}).get(tag), ComponentStore.in_cache()
                    bundle = (
                        bundler.redraw(published_bundle(published), store)
                        if published
                        else bundler.bundle(tag, store)
                    )
                    built: Bundle | PublisherError = replace(bundle, lease=lease)
            except PublisherError as error:
                lease.end()
                trim()
                built = error
            yield tag, built


def _build_in(folder: Path, bundler: "Bundler", tag: str) -> None:
    """Weights are written once, beside the folder, which then serves as their cache."""
    recipe = bundler.recipe
    with replacing(folder, recipe.name) as stage, Lease() as lease, lease.collecting():
        # OpenVINO IR is checked against the ONNX graph that it was made from, and only the cache keeps that.
        as_openvino = recipe.variants[tag].format == "openvino"
        bundle = bundler.bundle(
            tag, ComponentStore.in_cache() if as_openvino else ComponentStore(stage.workshop, stage.previous)
        )
        write_artifact(bundle, render_card(bundle.manifest, recipe.card), stage)


def build(
    recipe: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    variants: Sequence[str] = (),
    check: CheckLevel = "quick",
    rebuild: bool = False,
) -> dict[str, Path]:
    """Write each variant to `output`/TAG. Failures are raised after the other variants are built."""
    loaded = load_recipe(Path(recipe))
    folders = {tag: Path(output, tag) for tag in select_variants(loaded, variants)}
    inputs = [Path(recipe).resolve(), *pinning.local_files(loaded)]
    for folder in folders.values():
        require_replaceable(folder, loaded.name)
        if inside := next((file for file in inputs if file.is_relative_to(folder.resolve())), None):
            raise BuildError(
                f"{folder} would be replaced, and the recipe reads {inside}. Name another folder with -o."
            )
    failures = {}
    with _bundler(loaded, list(folders), pinning.pin(loaded), check, rebuild) as bundler:
        for tag, folder in folders.items():
            try:
                _build_in(folder, bundler, tag)
            except PublisherError as error:
                failures[tag] = error
            trim()
    if len(folders) == len(failures) == 1:
        raise next(iter(failures.values()))
    if failures:
        causes = "".join(f"\n  {tag}: {error}" for tag, error in failures.items())
        raise BuildError(f"{len(failures)} of {len(folders)} variants were not built:{causes}")
    return folders
