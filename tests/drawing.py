"""Artifacts of the tiny models, and the pictures that torch diffusers makes from their sources."""

import functools
import json
import re

import numpy as np
from PIL import Image

import publisher

PROMPT = "a photo of the cat"
STEPS = 3
IR = {"target": "openvino", "precision": "fp16", "format": "openvino"}
# In dB, between 8-bit pictures. Another seed or prompt gives less than 30.
SAME_IN_FP32, SAME_IN_FP16 = 70, 45


def write_recipe(path, source, variants, **fields):
    recipe = {"name": "tiny", "license": "mit", "source": {"path": str(source)}, "variants": variants}
    path.write_text(json.dumps(recipe | fields))
    return path


@functools.cache
def built(source, **variant):
    """An unchecked artifact, shared between tests: copy it to change it."""
    home = source.parent / re.sub(r"\W+", "-", f"built {variant}").strip("-")
    home.mkdir()
    return publisher.build(write_recipe(home / "recipe.yaml", source, {"v": variant}), home, check="none")[
        "v"
    ]


def torch_pipeline(source, class_name=None, **parts):
    import diffusers

    pipeline = getattr(diffusers, class_name or "DiffusionPipeline").from_pretrained(source, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, seed=7, **arguments):
    import torch

    defaults = {
        "prompt": PROMPT,
        "num_inference_steps": STEPS,
        "generator": torch.Generator().manual_seed(seed),
    }
    return pipeline(**defaults | arguments).images


def psnr(one, other):
    one, other = (np.asarray(picture, np.float64) for picture in (one, other))
    assert one.shape == other.shape
    assert other.std() > 5, "a flat picture would match anything flat"
    return 10 * np.log10(255**2 / max(np.mean((one - other) ** 2), 1e-10))


def photo(width=64, height=64):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)).resize(
        (width, height)
    )


def mask(width=64, height=64):
    picture = Image.new("L", (width, height))
    picture.paste(255, (16, 16, 48, 40))
    return picture


def snippets(card, heading):
    """(language, code) for each block under the card's heading that starts so."""
    section = card.partition(f"\n### {heading}")[2].partition("\n##")[0]
    found = re.findall(r"^```(\w+)\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)
    assert found, f"the card has no snippet under {heading}"
    return found
