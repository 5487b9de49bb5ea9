"""The last of the checks: a variant draws a picture from its own files, which is held against diffusers'."""

import xxhash

from publisher import memos
from publisher.artifact.bundle import Bundle
from publisher.artifact.manifest import DrawingResult, Manifest
from publisher.artifact.tasks import own_task, task_obstacle
from publisher.build_key import BUILD_CODE, code_hash, tool_versions
from publisher.builder.variant_build import VariantBuild
from publisher.cache import key_of
from publisher.checks import gate
from publisher.checks.runs import runtime_identity
from publisher.errors import CheckError, PublisherError
from publisher.families.family import Task
from publisher.recipe.spec import Precision
from publisher.targets.providers import TARGETS
from publisher.template import Frozen

# In dB. Faults are found by a replay, with nothing rounded; these stop a precision from ruining the picture.
LEAST_PSNR: dict[Precision, float] = {"fp32": 60, "fp16": 30, "int8": 18}


class Encoded(Frozen):
    data: bytes


def drawing_task(manifest: Manifest) -> Task | None:
    """The task that the variant draws by; None if its components alone make no picture."""
    return None if task_obstacle(manifest, own_task(manifest)) else own_task(manifest)


def coarsest_precision(manifest: Manifest) -> Precision:
    """The one that decides how near the source's the variant's pictures can be."""
    variant, target = manifest.variant, TARGETS[manifest.variant.target]
    used = {record.precision for name, record in manifest.components.items() if name != "safety_checker"}
    # Pictures are drawn with a provider's usual options, under which CUDA multiplies fp32 with fp16's digits.
    if variant.precision == "fp16" or (target.exact_options and gate.runs_natively(target, converted=False)):
        used.add("fp16")
    return max((one for one in gate.TOLERANCES if one in used), key=gate.TOLERANCES.__getitem__)


def source_key(job: VariantBuild, manifest: Manifest) -> str:
    """A name for all that the source's pictures depend on. Variants of one size share it."""
    checkpoint = job.checkpoint
    return key_of(
        {name: (network.fingerprint, network.config) for name, network in checkpoint.networks.items()},
        [
            {path: xxhash.xxh3_128_hexdigest(data) for path, data in files.items()}
            for files in (checkpoint.files, checkpoint.originals)
        ],
        checkpoint.index,
        drawing_task(manifest),
        manifest.variant.size,
        # An export's own graphs are run by onnxruntime.
        variant_key(manifest) if manifest.repacked else None,
        tool_versions("pillow", "scipy"),
        code_hash(*BUILD_CODE),
    )


def variant_key(manifest: Manifest) -> str:
    """A name for all that the variant's pictures depend on, besides what `source_key` covers."""
    target, is_ir = TARGETS[manifest.variant.target], manifest.variant.format == "openvino"
    runtime = runtime_identity(target, gate.runs_natively(target, is_ir))
    return key_of(manifest.digest, manifest.variant.model_dump(mode="json"), manifest.tools, runtime)


def _draw(bundle: Bundle, job: VariantBuild, task: Task) -> DrawingResult:
    from publisher.checks import picture_comparison
    from publisher.checks.built_model import built_model

    manifest = bundle.manifest
    request = picture_comparison.brief_request(job.checkpoint, manifest, task)
    assert request.size and request.steps
    with built_model(bundle, brief=manifest.variant.size is None) as model:

        def draw_source() -> Encoded:
            networks, label = job.source_networks(model), "Drawing with diffusers"
            drawn = picture_comparison.draw_source(
                job.checkpoint, manifest, networks, task, request, label, recorded=True
            )
            return Encoded(data=drawn.encode())

        key = key_of("source's drawing", source_key(job, manifest))
        source = picture_comparison.SourcePicture.decode(
            memos.memoized("references", key, Encoded, draw_source, job.is_stale).data
        )
        picture_comparison.require_same_wiring(model, task, request, source)
        picture, _ = picture_comparison.draw_variant(model, request, f"Drawing with {manifest.tag}")
    precision = coarsest_precision(manifest)
    psnr, least = picture_comparison.psnr(picture.pixels, source.pixels), LEAST_PSNR[precision]
    if not psnr >= least:
        raise CheckError(f"its picture is {psnr:.1f} dB from diffusers', where {precision} needs {least} dB.")
    return DrawingResult(
        size=request.size, steps=request.steps, psnr=round(psnr, 1), least_psnr=least, ran_on=model.ran_on
    )


def with_drawing_check(bundle: Bundle, job: VariantBuild) -> Bundle:
    """The bundle with the result in its manifest. Raises CheckError if it draws another picture, or none."""
    manifest = bundle.manifest
    task = drawing_task(manifest)
    if task is None:
        return bundle
    key = key_of("drawing", source_key(job, manifest), variant_key(manifest))
    try:
        result = memos.memoized(
            "references", key, DrawingResult, lambda: _draw(bundle, job, task), job.is_stale
        )
    except PublisherError as error:
        raise CheckError(f"The pipeline failed its check: {error}") from error
    return Bundle(manifest.model_copy(update={"drawing": result}), bundle.contents)
