"""The inputs on which FLUX.1's transformer is checked."""

import numpy as np

from publisher.arrays import Array, Arrays
from publisher.networks.probes import Feeder, Probe, cycled
from publisher.networks.transformer_checks import (
    noise_levels,
    noisy_latents,
    or_noise,
    text_outputs,
    transformer_checks,
)

# Each is multiplied by 1000 and taken for an angle. With larger ones, fp32's own rounding would show.
_GUIDANCES = (2.0, 1.0)


def packed(latents: Array) -> Array:
    """As tokens of 2x2 latents."""
    batch, channels, height, width = latents.shape
    patches = latents.reshape(batch, channels, height // 2, 2, width // 2, 2).transpose(0, 2, 4, 1, 3, 5)
    return patches.reshape(batch, -1, channels * 4)


def picture_positions(probe: Probe, axes: int) -> Array:
    """Each token's row and column, as the second and the third of its numbers."""
    grid = np.indices((1, probe.height // 2, probe.width // 2, *[1] * (axes - 3)), np.float32)
    return np.ascontiguousarray(grid.reshape(axes, -1).T)


def _inputs(source: Feeder, component: str, probe: Probe) -> Arrays:
    config, texts = source.settings(component), text_outputs(source, probe)
    states = [text["last_hidden_state"] for text in texts if "pooler_output" not in text]
    pooled = [text["pooler_output"] for text in texts if "pooler_output" in text]
    return {
        "hidden_states": packed(noisy_latents(source, component, probe)),
        "encoder_hidden_states": or_noise(states, probe.batch, probe.tokens, config.context_width),
        "pooled_projections": or_noise(pooled, probe.batch, config.pooled_width),
        "timestep": noise_levels(probe),
        "img_ids": picture_positions(probe, config.position_axes),
        "txt_ids": np.zeros((probe.tokens, config.position_axes), np.float32),
    } | ({"guidance": cycled(_GUIDANCES, probe.batch)} if config.takes_guidance else {})


CHECK_INPUTS = transformer_checks(_inputs)
