"""The sizes at which a component is checked, and inputs that resemble real ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from publisher.recipe.spec import CheckLevel
from publisher.template import GraphSpec

Arrays = dict[str, NDArray[Any]]

PROMPTS = (
    "a lighthouse on a cliff at sunset, waves, dramatic sky, highly detailed photograph, 35mm",
    "",
    "portrait of an old sailor with a pipe, oil painting, (masterpiece:1.2), " * 8,
)
TIMESTEPS = (999.0, 480.5, 1.0)
# An EDM model's timestep is a quarter of the logarithm of its noise level.
EDM_TIMESTEPS = (1.09375, 0.125, -1.5)


@dataclass(frozen=True)
class Probe:
    """`height` and `width` are in latents and `tokens` is the prompt's length; 0 where they do not apply."""

    batch: int
    height: int = 0
    width: int = 0
    tokens: int = 0
    shared_timestep: bool = False
    prompts: tuple[str, ...] = PROMPTS

    def __str__(self) -> str:
        size = f", {self.height}x{self.width} latents" if self.height else ""
        return f"batch {self.batch}{size}" + (f", {self.tokens} tokens" if self.tokens else "")


@dataclass(frozen=True)
class Case:
    """`expected` may name values inside the graph as well as its outputs."""

    label: str
    inputs: Arrays
    expected: Arrays


def probes_for(spec: GraphSpec, fixed_batch: int | None, native_side: int, level: CheckLevel) -> list[Probe]:
    """Odd and unequal sizes catch a branch or a size frozen into the graph. `native_side` is in latents."""
    tokens = spec.prompt_length
    if spec.component.startswith("text_encoder"):
        return (
            [Probe(fixed_batch, tokens=tokens)]
            if fixed_batch
            else [Probe(3, tokens=tokens), Probe(1, tokens=9)]
        )
    if spec.size:
        shapes = [(1, spec.size[1] // spec.scale, spec.size[0] // spec.scale)]
    elif spec.component == "safety_checker":
        shapes = [(2, 9, 11)]
    else:
        shapes = [(3, 9, 11), (2, 16, 8), *([(1, native_side, native_side)] if level == "full" else [])]
    probes = [Probe(fixed_batch or batch, height, width) for batch, height, width in shapes]
    if spec.component != "unet":
        return probes
    if fixed_batch:
        return [Probe(probe.batch, probe.height, probe.width, tokens, True) for probe in probes]
    # The second has one timestep for the whole batch, and two prompts' worth of tokens.
    return [
        Probe(probe.batch, probe.height, probe.width, tokens * (2 if at == 1 else 1), at == 1)
        for at, probe in enumerate(probes)
    ]


def noise(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pictures(batch: int, height: int, width: int) -> NDArray[np.float32]:
    """In [-1, 1], with a photograph's spectrum, and with the hard edges and flat black and white that
    drive a VAE's activations highest."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = (
        np.fft.rfft2(noise(batch, 4, height, width)) / np.maximum(frequency, 1 / max(height, width)) ** 1.5
    )
    fields = np.fft.irfft2(spectrum, (height, width))
    fields = (fields - fields.mean((2, 3), keepdims=True)) / fields.std((2, 3), keepdims=True)
    brightness, colour = fields[:, :1], fields[:, 1:]
    image = 0.5 * brightness + 0.2 * colour
    image = np.where(colour[:, :1] > 1, np.sign(brightness), image)
    return np.asarray(image.clip(-1, 1), np.float32)
