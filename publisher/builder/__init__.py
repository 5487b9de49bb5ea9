"""From a recipe to checked artifacts."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from publisher import sources
from publisher.artifact.bundle import Bundle
from publisher.artifact.card import render_card
from publisher.artifact.folder import require_replaceable, write_artifact
from publisher.artifact.manifest import Lineage
from publisher.builder.store import discard
from publisher.errors import BuildError, PublisherError, require_extra
from publisher.recipe.loader import load_recipe, select_variants
from publisher.recipe.spec import CheckLevel, Recipe

__all__ = ["build", "build_bundles", "discard"]


def build_bundles(
    recipe: Recipe,
    tags: Sequence[str],
    lineage: Lineage,
    *,
    check: CheckLevel = "quick",
    rebuild: bool = False,
) -> Iterator[tuple[str, Bundle | PublisherError]]:
    """One variant at a time, so that each can be published and freed before the next takes disk space."""
    require_extra("build", "torch", "diffusers", "transformers", "onnx", "onnx_ir", "onnxruntime")
    if any(recipe.variants[tag].format == "openvino" for tag in tags):
        require_extra("openvino", "openvino")
    from publisher.builder.assembly import bundles

    return bundles(recipe, tags, lineage, check, rebuild)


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
    failures = {}
    for tag, bundle in build_bundles(
        loaded, list(folders), sources.pin(loaded), check=check, rebuild=rebuild
    ):
        if isinstance(bundle, PublisherError):
            failures[tag] = bundle
        else:
            write_artifact(bundle, render_card(bundle.manifest, loaded.card), folders[tag])
    if len(folders) == len(failures) == 1:
        raise next(iter(failures.values()))
    if failures:
        causes = "".join(f"\n  {tag}: {error}" for tag, error in failures.items())
        raise BuildError(f"{len(failures)} of {len(folders)} variants were not built:{causes}")
    return folders
