"""What fp16, bf16 and int8 do to photographs on the two real VAEs, as PSNR from our fp32 graphs."""

import filecmp
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import publisher
from benchmarks.recipes import write_recipe
from publisher.cache import cache_root
from publisher.checks.gate import psnr
from publisher.checks.runs import EmulatedGraph, native_graph
from publisher.recipe.loader import load_recipe
from publisher.targets.providers import TARGETS

SIDE = 256
VARIANTS = {
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16", "target": "cuda"},
    "int8": {"precision": "int8", "precisions": {"vae_decoder": "int8"}},
    "bf16": {"precisions": {"vae_decoder": "bf16"}, "target": "openvino", "format": "openvino"},
}


def photograph(name: str) -> np.ndarray:
    picture = Image.fromarray(getattr(skimage.data, name)()).resize((SIDE, SIDE))
    return np.ascontiguousarray(np.float32(picture).transpose(2, 0, 1)[None] / 127.5 - 1)


def onnx_of(component: Path) -> Path:
    """For OpenVINO IR, the graph in the cache that it was converted from."""
    if (component / "model.onnx").exists():
        return component / "model.onnx"
    weights = component / "openvino_model.bin"
    cached = cache_root().glob(f"components/*/{weights.name}")
    return next(each for each in cached if filecmp.cmp(each, weights, shallow=False)).with_name("model.onnx")


def measure(name: str, folder: Path) -> None:
    shipped = load_recipe(Path(f"recipes/{name}.yaml"))
    source = {"repo": shipped.source.repo, "revision": shipped.source.revision}
    built = publisher.build(write_recipe(folder, source, VARIANTS), folder / name, check="none")

    def function(tag: str, half: str, takes: str, gives: str):
        path = onnx_of(built[tag] / half)
        graph = EmulatedGraph(path) if tag in ("fp16", "bf16") else native_graph(path, TARGETS["cpu"])
        return lambda array: graph({takes: array})[gives]

    encode = {tag: function(tag, "vae_encoder", "sample", "latent_sample") for tag in ("fp32", "fp16")}
    decode = {tag: function(tag, "vae_decoder", "latent_sample", "sample") for tag in VARIANTS}
    for title in ("astronaut", "coffee", "chelsea"):
        latents = encode["fp32"](photograph(title))
        expected = decode["fp32"](latents)
        pictures = {
            "fp16 decode": decode["fp16"](latents),
            "fp16 encode and decode": decode["fp16"](encode["fp16"](photograph(title))),
            "bf16 decode": decode["bf16"](latents),
            "int8 decode": decode["int8"](latents),
        }
        print(
            name,
            title,
            {what: round(psnr(picture, expected), 1) for what, picture in pictures.items()},
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        for vae in ("sdxl-vae", "sd-vae-ft-mse"):
            measure(vae, Path(work))
