"""The inputs on which a UNet is checked: the source's own text states, and its latents with noise."""

import math
from dataclasses import replace

import numpy as np

from publisher.arrays import Array, Arrays
from publisher.networks.probes import (
    CheckInputs,
    Feeder,
    Probe,
    cycled,
    noise,
    penultimate_state,
    picture_probes,
)
from publisher.template import GraphSpec

TIMESTEPS = (999.0, 480.5, 1.0)
# An EDM model's timestep is a quarter of the logarithm of its noise level.
EDM_TIMESTEPS = (1.09375, 0.125, -1.5)
# What SDXL's pipelines pass: original size, crop, and target size or (the refiner) an aesthetic score.
_TIME_IDS = {6: (1024, 1024, 0, 0, 1024, 1024), 5: (1024, 1024, 0, 0, 6)}
# In latents. Encoding a large picture takes as long as the step that it is for, so a small one is tiled.
_LARGEST_ENCODED_SIDE, _TILE_SIDE = 40, 19


def step_probes(spec: GraphSpec, fixed_batch: int | None, native_side: int | None) -> list[Probe]:
    """The second has one timestep for the whole batch, and two prompts' worth of tokens."""
    tokens, probes = spec.geometry.prompt_length, picture_probes(spec, fixed_batch, native_side)
    probes = [replace(probe, whole_timestep=spec.int64_inputs) for probe in probes]
    if fixed_batch:
        return [replace(probe, tokens=tokens, shared_timestep=True) for probe in probes]
    return [
        replace(probe, tokens=tokens * (2 if at == 1 else 1), shared_timestep=at == 1)
        for at, probe in enumerate(probes)
    ]


def _text_states(source: Feeder, outputs: Arrays) -> Array:
    return penultimate_state(outputs) if source.geometry.reads_hidden_states else outputs["last_hidden_state"]


def conditioning(source: Feeder, component: str, probe: Probe) -> Arrays:
    """Noise stands in where the recipe leaves the text encoders out."""
    config, geometry, count = source.settings(component), source.geometry, len(probe.prompts)
    length, width = geometry.prompt_length, config.context_width
    prompts = Probe(count, tokens=length, prompts=probe.prompts)
    texts = [source.outputs(encoder, prompts) for encoder in source.components("text_encoder")]
    layers = [_text_states(source, text) for text in texts]
    complete = sum(layer.shape[-1] for layer in layers) == width
    states = np.concatenate(layers, axis=-1) if complete else noise(count, length, width)
    longer = [np.roll(states, -at, axis=0) for at in range(math.ceil(probe.tokens / length))]
    inputs = {"encoder_hidden_states": cycled(np.concatenate(longer, axis=1), probe.batch)}
    if config.addition_embed_type and geometry.pooled_width:
        pooled = texts[-1]["text_embeds"] if complete else noise(1, geometry.pooled_width)
        numbers = config.count_time_ids(geometry.pooled_width)
        inputs["text_embeds"] = cycled(pooled, probe.batch)
        inputs["time_ids"] = cycled([_TIME_IDS.get(numbers, [512] * numbers)], probe.batch)
    if config.time_cond_proj_dim:
        inputs["timestep_cond"] = np.sin(noise(probe.batch, config.time_cond_proj_dim))
    return inputs


def _scaled_latents(source: Feeder, encoder: str, probe: Probe) -> Array:
    """As the denoiser sees them."""
    vae = source.settings(encoder)
    mean, deviation = (
        np.array(getattr(vae, f"latents_{name}", None) or usual, np.float32).reshape(-1, 1, 1)
        for name, usual in (("mean", 0), ("std", 1))
    )
    is_large = max(probe.height, probe.width) > _LARGEST_ENCODED_SIDE
    latents = source.latents(replace(probe, height=_TILE_SIDE, width=_TILE_SIDE) if is_large else probe)
    latents = cycled(cycled(latents, probe.height, axis=2), probe.width, axis=3)
    return np.asarray((latents - mean) / deviation * np.float32(vae.scaling_factor))


def denoising_step(source: Feeder, component: str, probe: Probe) -> Arrays:
    chosen, count = (slice(1, 2), 1) if probe.shared_timestep else (slice(None), probe.batch)
    timestep = cycled((EDM_TIMESTEPS if source.is_edm else TIMESTEPS)[chosen], count)
    timestep = np.floor(timestep) if probe.whole_timestep else timestep
    sample = noise(probe.batch, source.settings(component).in_channels, probe.height, probe.width)
    for encoder in source.components("encoder"):
        clean = cycled(_scaled_latents(source, encoder, probe), sample.shape[1], axis=1)
        angle = (cycled(TIMESTEPS[chosen], count) * np.float32(np.pi / 2000))[:, None, None, None]
        sample = np.cos(angle) * clean + np.sin(angle) * sample
    return {"sample": sample, "timestep": timestep, **conditioning(source, component, probe)}


def _controlled_step(source: Feeder, component: str, probe: Probe) -> Arrays:
    """With the residuals of all the ControlNets at once."""
    residuals = [source.outputs(control, probe) for control in source.components("control")]
    sums = {name: np.sum([each[name] for each in residuals], axis=0) for name in residuals[0]}
    return denoising_step(source, component, probe) | sums


STEP = CheckInputs(
    step_probes,
    denoising_step,
    fed_by=("text_encoder", "encoder"),
    takes="latents",
    conditioning=conditioning,
)
CHECK_INPUTS = {
    "denoiser": STEP,
    "controlled_denoiser": replace(
        STEP, make=_controlled_step, fed_by=(*STEP.fed_by, "control"), conditioning=None
    ),
}
