"""Puts a variant's components and small files together under one manifest."""

import json
from dataclasses import dataclass
from pathlib import Path

from publisher import schedulers
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import digest_of, entry_of
from publisher.artifact.manifest import LICENSE_FIELDS, Lineage, Manifest, SamplingRecord, VariantRecord
from publisher.build_key import build_key, tools_for
from publisher.builder.built_component import BuiltComponent, make_components, make_narrow_decoder
from publisher.builder.converted_tokenizers import converted_tokenizers
from publisher.builder.pipeline_files import component_config, left_out, pipeline_files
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
        as_openvino = variant.format == "openvino"
        build = build_type(
            tag,
            checkpoint,
            store,
            recipe.shard_size_of(variant),
            as_openvino,
            check,
            self.is_stale,
            recipe.calibration_prompts,
        )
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
            **recipe.model_dump(include=LICENSE_FIELDS),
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

        bundle = with_drawing_check(bundle, build.dequantized(graphs.values()))
        if not recipe.samples:
            return bundle
        from publisher.builder.samples import with_samples

        return with_samples(bundle, recipe.samples, build)
