"""Puts a variant's components and small files together under one manifest."""

import json
from dataclasses import dataclass
from pathlib import Path

from publisher import schedulers
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import digest_of, entry_of
from publisher.artifact.manifest import STATED_FIELDS, Lineage, Manifest, SamplingRecord, VariantRecord
from publisher.build_key import build_key, samples_key, tools_for
from publisher.builder.built_component import BuiltComponent, make_components, make_narrow_decoder
from publisher.builder.converted_tokenizers import converted_tokenizers
from publisher.builder.pipeline_files import component_config, left_out, pipeline_files, with_license_file
from publisher.builder.specs import (
    components_of,
    graph_spec,
    require_what_is_asked,
    sharing_weights,
    with_narrower_decoder,
)
from publisher.builder.store import ComponentStore
from publisher.builder.variant_build import VariantBuild
from publisher.cache import Staleness
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.errors import BuildError
from publisher.networks.kinds import kind_of
from publisher.precisions import PRECISIONS
from publisher.recipe.spec import CheckLevel, Recipe
from publisher.sources.formats.onnx_pipeline import OnnxCheckpoint
from publisher.targets.target import newest
from publisher.transport.gating import gated_repos


def _source_parts(checkpoint: Checkpoint) -> set[str]:
    """What the build key must know of the source; see `build_key`."""
    folders = {kind_of(network.class_name).folder for network in checkpoint.networks.values()}
    return folders | set(filter(None, [checkpoint.family, "onnx" if checkpoint.is_export else None]))


@dataclass(frozen=True)
class Bundler:
    """What the variants of one recipe have in common."""

    recipe: Recipe
    lineage: Lineage
    checkpoint: Checkpoint
    check: CheckLevel
    is_stale: Staleness

    def bundle(self, tag: str, store: ComponentStore) -> Bundle:
        try:
            return self._bundle(tag, store)
        except (OSError, MemoryError) as error:
            raise BuildError(f"The build stopped: {str(error) or 'out of memory'}") from error

    def _bundle(self, tag: str, store: ComponentStore) -> Bundle:
        recipe, lineage, checkpoint, check = self.recipe, self.lineage, self.checkpoint, self.check
        variant, build_type = recipe.variants[tag], VariantBuild
        names = components_of(recipe, variant, checkpoint)
        if isinstance(checkpoint, OnnxCheckpoint):
            from publisher.builder.repacking.repacking_build import RepackingBuild, fitted_variant

            variant, build_type = fitted_variant(checkpoint, variant, check), RepackingBuild
        build, as_openvino = self._build(build_type, tag, store), variant.format == "openvino"
        specs = [graph_spec(checkpoint, variant, name) for name in names]
        require_what_is_asked(variant, specs)
        made: dict[str, BuiltComponent] = {}
        # Only the checks can tell whether a decoder bears that.
        narrower = with_narrower_decoder(variant) if check != "none" and build_type is VariantBuild else None
        for group in sharing_weights(specs):
            narrow = None
            if narrower and group[0].role == "decoder":
                narrow = make_narrow_decoder(build, graph_spec(checkpoint, narrower, group[0].component))
            made |= narrow or make_components(build, group)
        components, graphs = {name: made[name] for name in names}, {name: made[name].graph for name in names}

        small = pipeline_files(checkpoint, components, as_openvino)
        small = with_license_file(small, recipe.license_file) if recipe.license_file else small
        small |= converted_tokenizers(checkpoint, variant, components, small, self.is_stale)
        for name, graph in graphs.items():
            small[f"{name}/config.json"] = component_config(graph.spec.class_name, graph.template.config)
        files = {path: entry_of(data) for path, data in small.items()}
        contents: dict[str, Path | bytes] = dict(small)
        for name, graph in graphs.items():
            for file, (path, entry) in graph.files.items():
                contents[f"{name}/{file}"], files[f"{name}/{file}"] = path, entry
        minimums = [
            version
            for graph in ([] if as_openvino else graphs.values())
            for version in (
                graph.template.minimum_onnxruntime,
                PRECISIONS[graph.spec.precision].first_onnxruntime,
            )
            if version
        ]
        manifest = Manifest(
            name=recipe.name,
            tag=tag,
            **recipe.model_dump(include=STATED_FIELDS),
            license_file=recipe.license_file.name if recipe.license_file else None,
            gated=gated_repos(lineage),
            digest=digest_of(files),
            build_key=build_key(recipe, tag, lineage, check, _source_parts(checkpoint)),
            family=checkpoint.family,
            pipeline=checkpoint.index["_class_name"] if checkpoint.index else None,
            variant=VariantRecord.of(variant),
            lineage=lineage,
            tools=tools_for(recipe, tag),
            check=check,
            minimum_onnxruntime=newest(minimums) if minimums else None,
            components={name: component.record for name, component in components.items()},
            left_out=left_out(checkpoint, components),
            repacked=isinstance(checkpoint, OnnxCheckpoint),
            scheduler=schedulers.name_of(json.loads(small[SCHEDULER_FILE])) if checkpoint.index else None,
            scheduler_class=checkpoint.index["scheduler"][1] if checkpoint.index else None,
            sampling=SamplingRecord.of(checkpoint.sampling),
            tokens=checkpoint.tokens,
            notes=checkpoint.notes,
            files=dict(sorted(files.items())),
        )
        bundle = Bundle(manifest, contents)
        if check == "none":
            return bundle
        from publisher.builder.drawing_check import with_drawing_check

        return self._with_samples(with_drawing_check(bundle, build.dequantized(graphs.values())), build)

    def redraw(self, published: Bundle, store: ComponentStore) -> Bundle:
        """A published variant with the recipe's samples in place of its own. No graph is built."""
        stated = self.recipe.model_dump(include=STATED_FIELDS)
        manifest = published.manifest.model_copy(
            update=stated | {"samples": (), "samples_key": None, "card_files": {}}
        )
        build = self._build(VariantBuild, manifest.tag, store)
        return self._with_samples(Bundle(manifest, published.contents), build)

    def _build(self, kind: type[VariantBuild], tag: str, store: ComponentStore) -> VariantBuild:
        recipe, variant = self.recipe, self.recipe.variants[tag]
        return kind(
            tag,
            self.checkpoint,
            store,
            recipe.shard_size_of(variant),
            variant.format == "openvino",
            self.check,
            self.is_stale,
            recipe.calibration_prompts,
        )

    def _with_samples(self, bundle: Bundle, build: VariantBuild) -> Bundle:
        if not self.recipe.samples:
            return bundle
        from publisher.builder.samples import with_samples

        drawn = with_samples(bundle, self.recipe.samples, build)
        manifest = drawn.manifest.model_copy(update={"samples_key": samples_key(self.recipe)})
        return Bundle(manifest, drawn.contents)
