"""The card's pictures: each of a recipe's samples through the variant, and through its source in torch."""

import io
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pydantic import BaseModel, ConfigDict

from publisher import events
from publisher.artifact.bundle import Bundle
from publisher.artifact.checksums import entry_of
from publisher.artifact.manifest import Manifest, Port, SampleRecord
from publisher.artifact.tasks import Task, own_task, task_obstacle
from publisher.build_key import BUILD_CODE, code_hash
from publisher.builder import memos
from publisher.cache import key_of
from publisher.checkpoint import Checkpoint
from publisher.checks import gate
from publisher.checks.runs import EmulatedGraph
from publisher.checks.torch_runs import run_in_torch
from publisher.families import NETWORK_OF, ComponentName
from publisher.recipe.spec import Sample
from publisher.runtime import drawing
from publisher.runtime.components import Component
from publisher.runtime.graphs import Graph, OpenVinoGraph, open_onnx_graph
from publisher.runtime.pictures import read_picture
from publisher.runtime.pipelines import assemble, graph_modules
from publisher.targets import TARGETS

_ROUND_TRIP_SIZE = (512, 512)


class Drawn(BaseModel):
    """Pixels in [-1, 1] before any rounding, and as PNGs the result and the picture that it started from."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    pixels: bytes
    png: bytes
    original: bytes | None
    flagged: bool = False


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _picture(pixels: NDArray[Any]) -> Image.Image:
    return Image.fromarray(((pixels.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8))


def _test_pattern(width: int, height: int) -> Image.Image:
    """Smooth colour, rings that get finer towards their edge, and steps from black to white."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    pixels = 0.8 * np.stack([x, -y, -x * y], axis=-1)
    distance = x**2 + (y + 0.12) ** 2
    pixels = np.where((distance < 0.45)[..., None], np.cos(70 * distance)[..., None], pixels)
    return _picture(np.where((y > 0.75)[..., None], (np.round(x * 4) / 4)[..., None], pixels))


def _start_picture(sample: Sample, size: tuple[int, int] | None, native: tuple[int, int]) -> Image.Image:
    if sample.image is None:
        return _test_pattern(*(size or native))
    picture = read_picture(sample.image)
    return picture.resize(size or drawing.size_for(picture, native), Image.Resampling.LANCZOS)


def _middle_of(picture: Image.Image) -> Image.Image:
    mask = Image.new("L", picture.size)
    ImageDraw.Draw(mask).ellipse([side * part for part in (0.25, 0.75) for side in picture.size], fill=255)
    return mask


def _draw(
    folder: Path,
    manifest: Manifest,
    components: Mapping[str, Component],
    sample: Sample,
    task: Task | None,
    label: str,
) -> Drawn:
    """With no task, a round trip through the VAE."""
    networks, size = graph_modules(folder, components), manifest.variant.size or sample.size
    start, flagged = None, False
    if task is None:
        start = _start_picture(sample, size, _ROUND_TRIP_SIZE)
        given = torch.from_numpy(np.asarray(start, np.float32) / 127.5 - 1).permute(2, 0, 1)[None]
        with events.step(label):
            result = networks["vae"].decode(networks["vae"].encode(given).latent_dist.mode()).sample
        pixels = result[0].permute(1, 2, 0).numpy()
    else:
        pipeline = assemble(folder, manifest, networks, task)
        if task != "text-to-image":
            start = _start_picture(sample, size, drawing.native_size(pipeline))
        mask = _middle_of(start) if start and task == "inpainting" else None
        request = drawing.Request(
            sample.prompt, (sample.seed,), size=size, steps=sample.steps, image=start, mask=mask
        )
        arguments = drawing.arguments_for(pipeline, request) | {"output_type": "np"}
        output = drawing.call(pipeline, label, arguments)
        pixels, flagged = output.images[0] * 2 - 1, any(getattr(output, "nsfw_content_detected", None) or ())
    return Drawn(
        pixels=pixels.tobytes(),
        png=_png(_picture(pixels)),
        original=_png(start) if start else None,
        flagged=flagged,
    )


def _for_torch(port: Port) -> Port:
    dtype = "float32" if port.dtype.startswith("float") else port.dtype
    return Port(name=port.name, dtype=dtype, shape=("batch_size", *port.shape[1:]))


def _source_components(manifest: Manifest, checkpoint: Checkpoint) -> dict[str, Component]:
    def opener(name: ComponentName) -> Callable[[], Graph]:
        return lambda: lambda inputs: run_in_torch(name, checkpoint.networks[NETWORK_OF[name]], dict(inputs))

    return {
        name: Component(name, [_for_torch(port) for port in record.inputs], opener(cast(ComponentName, name)))
        for name, record in manifest.components.items()
        if name != "safety_checker"
    }


def _variant_components(bundle: Bundle) -> tuple[dict[str, Component], str]:
    """On the variant's provider if it is here, else as the checks run it. Also says which of the two."""
    variant = bundle.manifest.variant
    target, file = TARGETS[variant.target], variant.graph_file
    opener: Callable[[Path], Graph]
    if variant.format == "openvino":
        opener, where = partial(OpenVinoGraph, device="CPU"), "OpenVINO CPU"
    elif gate.runs_natively(target, converted=False):
        opener, where = partial(open_onnx_graph, target=target), target.provider
    else:
        opener, where = EmulatedGraph, "the CPU as a stand-in"
    return {
        name: Component(name, record.inputs, partial(opener, cast(Path, bundle.contents[f"{name}/{file}"])))
        for name, record in bundle.manifest.components.items()
    }, where


def _write_small_files(bundle: Bundle, folder: Path) -> None:
    for path, content in bundle.contents.items():
        if isinstance(content, bytes):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)


def with_samples(
    bundle: Bundle, samples: tuple[Sample, ...], checkpoint: Checkpoint, rebuild: bool
) -> Bundle:
    """The bundle with its card's pictures. Variants of one source share torch's through the cache."""
    manifest = bundle.manifest
    task = None if task_obstacle(manifest, own_task(manifest)) else own_task(manifest)
    if task is None and not {"vae_encoder", "vae_decoder"} <= manifest.components.keys():
        events.notice(f"{manifest.tag} has no samples: its components alone cannot make a picture.")
        return bundle
    ours, where = _variant_components(bundle)
    sides = [
        ("torch", _source_components(manifest, checkpoint), manifest.lineage.model_dump_json()),
        (manifest.tag, ours, f"{manifest.digest} on {where}"),
    ]
    common = (task, manifest.variant.size, manifest.tools, code_hash(*BUILD_CODE, "runtime"))
    records = []
    files: dict[str, bytes] = {}
    with tempfile.TemporaryDirectory() as folder:
        _write_small_files(bundle, Path(folder))
        for number, sample in enumerate(samples, 1):
            drawn = []
            for side, components, identity in sides:
                key = key_of("sample", sample.model_dump(mode="json"), identity, *common)
                label = f"Drawing sample {number} with {side}"
                draw = partial(_draw, Path(folder), manifest, components, sample, task, label)
                drawn.append(memos.memoized("references", key, Drawn, draw, fresh=rebuild))
            reference, picture = drawn
            if picture.flagged:
                events.notice(f"Sample {number} is left off the card: the safety checker flagged it.")
                continue
            pngs = {"picture": picture.png, "reference": reference.png, "original": picture.original}
            paths = {role: f"samples/{number}-{role}.png" for role, png in pngs.items() if png}
            files |= {path: cast(bytes, pngs[role]) for role, path in paths.items()}
            psnr = gate.psnr(*(np.frombuffer(each.pixels, np.float32) for each in (picture, reference)))
            public = sample.model_copy(update={"image": None})
            records.append(SampleRecord(sample=public, psnr=round(psnr, 1), ran_on=where, **paths))
    update = {"samples": tuple(records), "card_files": {path: entry_of(png) for path, png in files.items()}}
    return Bundle(manifest.model_copy(update=update), {**bundle.contents, **files})
