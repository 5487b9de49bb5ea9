"""Puts a variant's components and small files together under one manifest."""

import json
from dataclasses import dataclass
from pathlib import Path

from publisher import schedulers
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import digest_of, entry_of
from publisher.artifact.manifest import LICENSE_FIELDS, Lineage, Manifest, SamplingRecord, VariantRecord
from publisher.build_key import build_key, tools_for
from publisher.builder.built_component import make_component
from publisher.builder.pipeline_files import component_config, left_out, pipeline_files
from publisher.builder.specs import components_of, graph_spec
from publisher.builder.store import ComponentStore
from publisher.builder.variant_build import VariantBuild
from publisher.cache import Staleness
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.errors import BuildError
from publisher.recipe.spec import CheckLevel, Recipe
from publisher.sources.formats.onnx_pipeline import OnnxCheckpoint
from publisher.targets.target import newest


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
        variant, names, job_type = recipe.variants[tag], components_of(recipe, checkpoint), VariantBuild
        if isinstance(checkpoint, OnnxCheckpoint):
            from publisher.builder.repacking.repacking_build import RepackingBuild, fitted_variant

            variant, job_type = fitted_variant(checkpoint, variant, check), RepackingBuild
            names = [name for name in names if name in checkpoint.graphs]
        job = job_type(
            tag,
            checkpoint,
            store,
            recipe.shard_size,
            variant.format == "openvino",
            check,
            self.is_stale,
            recipe.calibration_prompts,
        )
        specs = {name: graph_spec(checkpoint, variant, name) for name in names}
        if variant.precision == "int8" and all(spec.precision != "int8" for spec in specs.values()):
            raise BuildError(
                "`precision: int8` quantizes the UNet, and this variant would have nothing in int8. "
                "To quantize another component, name it in `precisions`."
            )
        components = {name: make_component(job, spec) for name, spec in specs.items()}

        small = pipeline_files(checkpoint, components)
        for name, component in components.items():
            small[f"{name}/config.json"] = component_config(name, specs[name].class_name, component.config)
        files = {path: entry_of(data) for path, data in small.items()}
        contents: dict[str, Path | bytes] = dict(small)
        for name, component in components.items():
            for file, entry in component.stored.files.items():
                files[f"{name}/{file}"], contents[f"{name}/{file}"] = entry, component.stored.folder / file

        minimums = [
            version for component in components.values() if (version := component.minimum_onnxruntime)
        ]
        manifest = Manifest(
            name=recipe.name,
            tag=tag,
            **recipe.model_dump(include=LICENSE_FIELDS),
            digest=digest_of(files),
            build_key=build_key(recipe, tag, lineage, check),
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

        bundle = with_drawing_check(bundle, job)
        if not recipe.samples:
            return bundle
        from publisher.builder.samples import with_samples

        return with_samples(bundle, recipe.samples, job)
