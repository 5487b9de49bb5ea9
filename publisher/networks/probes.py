"""The sizes at which a graph is checked, and what networks use to make inputs that resemble real ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from publisher.arrays import Array, Arrays
from publisher.checkpoint import Geometry
from publisher.families.slots import Role
from publisher.template import GraphSpec

PROMPTS = (
    "a lighthouse on a cliff at sunset, waves, dramatic sky, highly detailed photograph, 35mm",
    "",
    "portrait of an old sailor with a pipe, oil painting, (masterpiece:1.2), " * 8,
)


@dataclass(frozen=True)
class Probe:
    """`height` and `width` are in latents and `tokens` is the prompt's length; 0 where they do not apply."""

    batch: int
    height: int = 0
    width: int = 0
    tokens: int = 0
    shared_timestep: bool = False
    whole_timestep: bool = False
    prompts: tuple[str, ...] = PROMPTS

    def __str__(self) -> str:
        size = f", {self.height}x{self.width} latents" if self.height else ""
        return f"batch {self.batch}{size}" + (f", {self.tokens} tokens" if self.tokens else "")


# One prompt of these is cut, and one is nearly all padding.
SHORT_PROMPTS = Probe(len(PROMPTS), tokens=40)


class Feeder(Protocol):
    """The source's other networks, from which a component's inputs are chained as in a pipeline."""

    @property
    def geometry(self) -> Geometry: ...

    @property
    def is_edm(self) -> bool:
        """Whether its scheduler gives noise levels in place of timesteps."""

    def settings(self, component: str) -> Any:
        """The config of the component's network, with the library's defaults."""

    def components(self, role: Role) -> list[str]:
        """The source's components that have this role."""

    def outputs(self, component: str, probe: Probe) -> Arrays:
        """What the source gives for one of those components."""

    def latents(self, probe: Probe) -> Array:
        """What the source's encoder makes of pictures."""

    def tokenize(self, component: str, probe: Probe) -> Arrays:
        """`input_ids` and `attention_mask` of the probe's prompts, from this text encoder's own tokenizer."""


@dataclass(frozen=True)
class CheckInputs:
    """How one role of a network is checked.

    `probes` takes the spec, the graph's fixed batch if it has one, and the model's own side in latents if
    that is to be checked too. `make` takes the component's name and a probe. `fed_by` are the roles whose
    results it may use.
    """

    probes: Callable[[GraphSpec, int | None, int | None], list[Probe]]
    make: Callable[[Feeder, str, Probe], Arrays]
    fed_by: tuple[Role, ...] = ()
    # Whether the first input is a picture or latents, whose size decides the range of its activations.
    takes: str | None = None
    # The result whose error int8's calibration weighs. By default, the first.
    measured: str | None = None
    # Of a denoiser: its inputs other than the latents and the timestep.
    conditioning: Callable[[Feeder, str, Probe], Arrays] | None = None


def picture_probes(spec: GraphSpec, fixed_batch: int | None, native_side: int | None) -> list[Probe]:
    """Odd and unequal sizes catch a branch that is wrong for some of them."""
    if spec.size:
        width, height = (side // spec.geometry.pixels_per_latent for side in spec.size)
        probes = [Probe(1, height, width)]
    else:
        probes = [
            Probe(3, 9, 11),
            Probe(2, 16, 8),
            *([Probe(1, native_side, native_side)] if native_side else []),
        ]
    return [replace(probe, batch=fixed_batch or probe.batch) for probe in probes]


def long_prompt_probes(spec: GraphSpec, fixed_batch: int | None, native_side: int | None) -> list[Probe]:
    """For T5 and Qwen3, where a token costs billions of operations. Only `full` checks the whole length."""
    whole = Probe(fixed_batch or 1, tokens=spec.geometry.long_prompt_length)
    return [whole] if fixed_batch else [SHORT_PROMPTS, Probe(1, tokens=9), *([whole] if native_side else [])]


def penultimate_state(outputs: Arrays) -> Array:
    """Of a text encoder that gives all its hidden states."""
    return [state for name, state in outputs.items() if name.startswith("hidden_states.")][-2]


def cycled(array: Any, count: int, axis: int = 0) -> Array:
    """The array repeated or cut along an axis, to this size."""
    return np.take(np.asarray(array, np.float32), range(count), axis, mode="wrap")


def noise(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def noise_latents(vae: Any, probe: Probe) -> Array:
    """Noise that is about as large as the latents of a VAE with these settings."""
    return noise(probe.batch, vae.latent_channels, probe.height, probe.width) / np.float32(vae.scaling_factor)


def pictures(batch: int, height: int, width: int) -> Array:
    """Pictures in [-1, 1] with a photograph's spectrum.

    They have the hard edges and the flat black and white that drive a VAE's activations highest.
    """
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


def pictures_for(source: Feeder, probe: Probe) -> Array:
    scale = source.geometry.pixels_per_latent
    return pictures(probe.batch, probe.height * scale, probe.width * scale)
