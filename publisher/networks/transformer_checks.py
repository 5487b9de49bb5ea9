"""What the checks of all denoising transformers have in common: small probes, latents and text states."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from publisher.arrays import Array, Arrays
from publisher.networks.probes import SHORT_PROMPTS, CheckInputs, Feeder, Probe, cycled, noise, picture_probes
from publisher.template import GraphSpec

# The share of noise in each row's latents.
_NOISE_LEVELS = (1.0, 0.4805, 0.03)


def _probes(spec: GraphSpec, fixed_batch: int | None, native_side: int | None) -> list[Probe]:
    """Every token costs billions of operations, so there are few. Their numbers are odd and unequal."""
    tokens = spec.geometry.long_prompt_length
    if spec.size:
        probes = [replace(picture_probes(spec, None, None)[0], tokens=SHORT_PROMPTS.tokens)]
    else:
        probes = [Probe(2, 6, 10, tokens=SHORT_PROMPTS.tokens), Probe(1, 16, 8, tokens=17)]
        probes += [Probe(1, native_side, native_side, tokens)] if native_side else []
    return [replace(probe, batch=fixed_batch, tokens=tokens) for probe in probes] if fixed_batch else probes


def transformer_checks(make: Callable[[Feeder, str, Probe], Arrays]) -> dict[str, CheckInputs]:
    return {"denoiser": CheckInputs(_probes, make, fed_by=("text_encoder", "encoder"))}


def noise_levels(probe: Probe) -> Array:
    """A batch of one is halfway, where both the picture and the noise count."""
    return cycled(_NOISE_LEVELS[probe.batch == 1 :], probe.batch)


def noisy_latents(source: Feeder, component: str, probe: Probe) -> Array:
    """The source's own latents of pictures, normalized and mixed with noise as in flow matching."""
    latents = noise(probe.batch, source.settings(component).latent_channels, probe.height, probe.width)
    if not source.components("encoder"):
        return latents
    clean, level = source.latents(probe), noise_levels(probe)[:, None, None, None]
    return np.asarray((1 - level) * (clean - clean.mean()) / clean.std() + level * latents, np.float32)


def text_outputs(source: Feeder, probe: Probe) -> list[Arrays]:
    """What each text encoder gives, with the probe's batch. Short prompts reuse the encoders' own cases."""
    geometry, outputs = source.geometry, []
    for encoder in source.components("text_encoder"):
        if source.settings(encoder).pooled_width:
            prompts = replace(SHORT_PROMPTS, tokens=geometry.prompt_length)
        else:
            prompts = SHORT_PROMPTS if probe.tokens <= SHORT_PROMPTS.tokens else Probe(1, tokens=probe.tokens)
        outputs.append(
            {name: cycled(each, probe.batch) for name, each in source.outputs(encoder, prompts).items()}
        )
    return outputs


def or_noise(parts: list[Array], *shape: int) -> Array:
    """The parts side by side. Noise stands in where the recipe leaves out a text encoder that they need."""
    if sum(part.shape[-1] for part in parts) != shape[-1]:
        return noise(*shape)
    joined = np.concatenate(parts, axis=-1)
    return np.ascontiguousarray(joined[:, : shape[1]])
