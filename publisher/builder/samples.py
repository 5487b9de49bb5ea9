"""The card's pictures: each of a recipe's samples through the variant, and through its source in torch."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from publisher import events, memos
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import entry_of
from publisher.artifact.manifest import SampleRecord, SampleSettingsRecord
from publisher.builder.drawing_check import coarsest_precision, drawing_task, source_key, variant_key
from publisher.builder.variant_build import VariantBuild
from publisher.cache import key_of
from publisher.checks import picture_comparison
from publisher.checks.built_model import BuiltModel, built_model
from publisher.errors import CheckError
from publisher.families.family import Task
from publisher.families.slots import VAE
from publisher.recipe.spec import Sample
from publisher.runtime import drawing
from publisher.runtime.image_files import keep_unmasked, picture_of, read_picture
from publisher.runtime.picture_sizes import native_size, side_multiple, size_for
from publisher.runtime.pipelines import Choices, assemble, fewest_steps, graph_modules
from publisher.template import Frozen

USUAL_STEPS = 20
_ROUND_TRIP_SIZE = (512, 512)


class Drawn(Frozen):
    """`pixels` are float32 in [0, 1], before any rounding."""

    pixels: bytes
    png: bytes
    flagged: bool = False


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _drawn(pixels: NDArray[Any], request: drawing.Request) -> Drawn:
    picture = picture_of(pixels)
    if request.image and request.mask:
        picture = keep_unmasked(picture, request.image, request.mask, picture.size)
    return Drawn(pixels=pixels.tobytes(), png=_png(picture))


def _start_picture(sample: Sample, size: tuple[int, int] | None, pipeline: Any = None) -> Image.Image:
    native = native_size(pipeline) if pipeline else _ROUND_TRIP_SIZE
    if sample.image is None:
        return picture_comparison.pattern(*(size or native))
    picture = read_picture(sample.image)
    return picture.resize(
        size or size_for(picture, native, side_multiple(pipeline)), Image.Resampling.LANCZOS
    )


def _request(model: BuiltModel, sample: Sample, task: Task | None) -> drawing.Request:
    """With no task, only its image counts."""
    size = model.manifest.variant.size or sample.size
    request = drawing.Request(sample.prompt, (sample.seed,), size=size, steps=sample.steps or USUAL_STEPS)
    if task is None:
        return replace(request, image=_start_picture(sample, size))
    pipeline = assemble(model, model.components(), task, Choices())
    steps = max(sample.steps or pipeline.sampling.steps or USUAL_STEPS, fewest_steps(pipeline))
    if task == "text-to-image":
        return replace(request, steps=steps, size=size or native_size(pipeline))
    start = _start_picture(sample, size, pipeline)
    return picture_comparison.with_start(replace(request, steps=steps, size=start.size), task, start)


def _round_trip(networks: Callable[[], dict[str, Any]], request: drawing.Request, label: str) -> Drawn:
    from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion_img2img import retrieve_latents

    vae = networks()[VAE.name]
    given = torch.from_numpy(np.asarray(request.image, np.float32) / 127.5 - 1).permute(2, 0, 1)[None]
    with events.step(label), torch.no_grad():
        result = vae.decode(retrieve_latents(vae.encode(given), sample_mode="argmax")).sample
    return _drawn(result[0].permute(1, 2, 0).numpy() / 2 + 0.5, request)


def _by_source(
    build: VariantBuild, model: BuiltModel, task: Task | None, request: drawing.Request, label: str
) -> Drawn:
    if task is None:
        return _round_trip(partial(build.source_networks, model), request, label)
    networks = build.source_networks(model)
    drawn = picture_comparison.draw_source(
        build.checkpoint, model.manifest, networks, task, request, label, recorded=False
    )
    return _drawn(drawn.pixels, request)


def _by_variant(model: BuiltModel, task: Task | None, request: drawing.Request, label: str) -> Drawn:
    if task is None:
        return _round_trip(lambda: graph_modules(model, model.components(one_at_a_time=True)), request, label)
    picture, flagged = picture_comparison.draw_variant(model, request, label)
    return Drawn(pixels=picture.pixels.tobytes(), png=_png(picture.image), flagged=flagged)


def with_samples(bundle: Bundle, samples: tuple[Sample, ...], build: VariantBuild) -> Bundle:
    """The bundle with its card's pictures. Raises CheckError if one is too far from the source's."""
    manifest = bundle.manifest
    task, precision = drawing_task(manifest), coarsest_precision(manifest)
    if task is None and not {*VAE.components.values()} <= manifest.components.keys():
        events.notice(f"{manifest.tag} has no samples: its components alone cannot make a picture.")
        return bundle
    records = []
    files: dict[str, bytes] = {}
    with built_model(bundle, brief=False) as model:
        for number, sample in enumerate(samples, 1):
            request, label = _request(model, sample, task), f"Drawing sample {number} with"
            key = key_of("sample", sample.model_dump(mode="json"), source_key(build, manifest))
            reference, picture = (
                memos.memoized("references", side, Drawn, draw, build.is_stale)
                for side, draw in (
                    (key, partial(_by_source, build, model, task, request, f"{label} torch")),
                    (
                        key_of(key, variant_key(manifest)),
                        partial(_by_variant, model, task, request, f"{label} {manifest.tag}"),
                    ),
                )
            )
            psnr = picture_comparison.psnr(
                *(np.frombuffer(each.pixels, np.float32) for each in (picture, reference))
            )
            if not psnr >= precision.least_sample_psnr:
                raise CheckError(
                    f"Sample {number} failed its check: it is {psnr:.1f} dB from the source's picture, where "
                    f"{precision.name} needs {precision.least_sample_psnr} dB. Build the denoiser or the VAE "
                    "at a higher precision."
                )
            if picture.flagged:
                events.notice(f"Sample {number} is left off the card: the safety checker flagged it.")
                continue
            pngs = {"picture": picture.png, "reference": reference.png}
            pngs |= {"original": _png(request.image)} if request.image else {}
            paths = {role: f"samples/{number}-{role}.png" for role in pngs}
            files |= {path: pngs[role] for role, path in paths.items()}
            public = SampleSettingsRecord.of(sample.model_copy(update={"steps": request.steps}))
            records.append(SampleRecord(sample=public, psnr=round(psnr, 1), ran_on=model.ran_on, **paths))
    update = {"samples": tuple(records), "card_files": {path: entry_of(png) for path, png in files.items()}}
    return Bundle(manifest.model_copy(update=update), {**bundle.contents, **files})
