"""From a recipe to checked artifacts."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from publisher import sources
from publisher.artifact.bundle import Bundle
from publisher.artifact.card import render_card
from publisher.artifact.folder import replacing, require_replaceable, write_artifact
from publisher.artifact.manifest import Lineage
from publisher.builder.store import Store, discard
from publisher.cache import Staleness
from publisher.errors import BuildError, PublisherError, require_extra
from publisher.recipe.loader import load_recipe, select_variants
from publisher.recipe.spec import CheckLevel, Recipe

if TYPE_CHECKING:
    from publisher.builder.assembly import Assembler

__all__ = ["build", "build_bundles", "discard"]


def _assembler(
    recipe: Recipe, tags: Sequence[str], lineage: Lineage, check: CheckLevel, rebuild: bool
) -> "Assembler":
    require_extra("build", "torch", "diffusers", "transformers", "onnx", "onnx_ir", "onnxruntime")
    if any(recipe.variants[tag].format == "openvino" for tag in tags):
        require_extra("openvino", "openvino")
    from publisher.builder.assembly import Assembler

    return Assembler(recipe, lineage, sources.open_checkpoint(recipe, lineage), check, Staleness(rebuild))


def build_bundles(
    recipe: Recipe,
    tags: Sequence[str],
    lineage: Lineage,
    *,
    check: CheckLevel = "quick",
    rebuild: bool = False,
) -> Iterator[tuple[str, Bundle | PublisherError]]:
    """One variant at a time, so that each can be published and freed before the next takes disk space."""
    assembler = _assembler(recipe, tags, lineage, check, rebuild)
    for tag in tags:
        try:
            yield tag, assembler.bundle(tag, Store.in_cache())
        except PublisherError as error:
            yield tag, error


def _build_in(folder: Path, assembler: "Assembler", tag: str) -> None:
    """Weights are written once, beside the folder, which then serves as their cache."""
    recipe = assembler.recipe
    with replacing(folder) as stage:
        # OpenVINO IR is checked against the ONNX graph that it was made from, and only the cache keeps that.
        as_openvino = recipe.variants[tag].format == "openvino"
        bundle = assembler.bundle(
            tag, Store.in_cache() if as_openvino else Store(stage.workshop, stage.previous)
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
    for folder in folders.values():
        require_replaceable(folder)
    assembler = _assembler(loaded, list(folders), sources.pin(loaded), check, rebuild)
    failures = {}
    for tag, folder in folders.items():
        try:
            _build_in(folder, assembler, tag)
        except PublisherError as error:
            failures[tag] = error
    if len(folders) == len(failures) == 1:
        raise next(iter(failures.values()))
    if failures:
        causes = "".join(f"\n  {tag}: {error}" for tag, error in failures.items())
        raise BuildError(f"{len(failures)} of {len(folders)} variants were not built:{causes}")
    return folders
