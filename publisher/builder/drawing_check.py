"""The last of the checks: a variant draws a picture from its own files, which is held against diffusers'."""

from collections.abc import Sequence
from functools import partial

import xxhash

from publisher import memos
from publisher.artifact.bundle import Bundle
from publisher.artifact.manifest import DrawingResult, Manifest
from publisher.artifact.tasks import own_task, task_obstacle
from publisher.build_key import tool_versions
from publisher.builder.variant_build import VariantBuild
from publisher.cache import key_of
from publisher.checks import gate
from publisher.checks.runs import runtime_identity
from publisher.checks.stored_arrays import StoredArrays
from publisher.code_hashes import all_build_code
from publisher.errors import CheckError, PublisherError
from publisher.families.components import control_names, role_of, with_role
from publisher.families.family import Task
from publisher.precisions import PRECISIONS, Precision, picture_limits
from publisher.targets.providers import TARGETS


def drawing_task(manifest: Manifest) -> Task | None:
    """The task that the variant draws by; None if its components alone make no picture."""
    return None if task_obstacle(manifest, own_task(manifest)) else own_task(manifest)


def coarsest_precision(manifest: Manifest) -> Precision:
    """The one that decides how near the source's the variant's pictures can be."""
    variant, target = manifest.variant, TARGETS[manifest.variant.target]
    used = {
        record.precision for name, record in manifest.components.items() if role_of(name) != "safety_checker"
    }
    # Pictures are drawn with a provider's usual options, under which CUDA multiplies fp32 with fp16's digits.
    if variant.precision == "fp16" or (target.exact_options and gate.runs_natively(target, converted=False)):
        used.add("fp16")
    loosest = min((PRECISIONS[name] for name in used), key=lambda precision: precision.least_psnr)
    return picture_limits(loosest, (record.weights for record in manifest.components.values()))


def source_key(build: VariantBuild, manifest: Manifest) -> str:
    """A name for all that the source's pictures depend on. Variants of one size share it."""
    checkpoint = build.checkpoint
    return key_of(
        {name: (network.fingerprint, network.config) for name, network in checkpoint.networks.items()},
        [
            {path: xxhash.xxh3_128_hexdigest(data) for path, data in files.items()}
            for files in (checkpoint.files, checkpoint.originals)
        ],
        checkpoint.index,
        drawing_task(manifest),
        with_role(manifest.left_out, "text_encoder"),
        manifest.variant.size,
        # An export's own graphs are run by onnxruntime.
        variant_key(manifest) if manifest.repacked else None,
        tool_versions("pillow", "scipy"),
        all_build_code(),
    )


def variant_key(manifest: Manifest) -> str:
    """A name for all that the variant's pictures depend on, besides what `source_key` covers."""
    target, is_ir = TARGETS[manifest.variant.target], manifest.variant.format == "openvino"
    runtime = runtime_identity(target, gate.runs_natively(target, is_ir))
    return key_of(manifest.digest, manifest.variant.model_dump(mode="json"), manifest.tools, runtime)


def _draw(bundle: Bundle, build: VariantBuild, task: Task, controls: Sequence[str]) -> DrawingResult:
    from publisher.checks import picture_comparison
    from publisher.checks.built_model import built_model
    from publisher.runtime.pipelines import pools_residuals

    manifest = bundle.manifest
    with built_model(bundle, brief=True) as model:
        # In the order that `generate` gives them.
        ordered = sorted(controls, key=partial(pools_residuals, model))
        request = picture_comparison.brief_request(build.checkpoint, manifest, task, ordered)
        assert request.size and request.steps

        def draw_source() -> StoredArrays:
            networks, label = build.source_networks(model), "Drawing with diffusers"
            drawn = picture_comparison.draw_source(
                build.checkpoint, manifest, networks, task, request, label, recorded=True
            )
            return drawn.stored()

        key = key_of("source's drawing", controls, request.prompt_length, source_key(build, manifest))
        source = picture_comparison.SourcePicture.of(
            memos.memoized("references", key, StoredArrays, draw_source, build.is_stale)
        )
        picture_comparison.require_same_wiring(model, task, request, source)
        picture, _ = picture_comparison.draw_variant(model, request, f"Drawing with {manifest.tag}")
    precision = coarsest_precision(manifest)
    psnr, least = picture_comparison.psnr(picture.pixels, source.pixels), precision.least_psnr
    if not psnr >= least:
        raise CheckError(
            f"its picture is {psnr:.1f} dB from diffusers', where {precision.name} needs {least} dB."
        )
    return DrawingResult(
        size=request.size, steps=request.steps, psnr=round(psnr, 1), least_psnr=least, ran_on=model.ran_on
    )


def with_drawing_check(bundle: Bundle, build: VariantBuild) -> Bundle:
    """The bundle with the result in its manifest. Raises CheckError if it draws another picture, or none."""
    manifest = bundle.manifest
    task = drawing_task(manifest)
    if task is None:
        return bundle
    drawings: dict[str, list[str]] = {"drawing": []}
    if controls := control_names(manifest.components):
        drawings["controlled_drawing"] = controls
    results = {}
    for field, names in drawings.items():
        key, draw = (
            key_of(field, source_key(build, manifest), variant_key(manifest)),
            partial(_draw, bundle, build, task, names),
        )
        try:
            results[field] = memos.memoized("references", key, DrawingResult, draw, build.is_stale)
        except PublisherError as error:
            raise CheckError(
                f"The pipeline failed its check{' with its ControlNets' * bool(names)}: {error}"
            ) from error
    return Bundle(manifest.model_copy(update=results), bundle.contents)
