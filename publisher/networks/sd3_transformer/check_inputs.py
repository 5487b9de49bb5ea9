"""The inputs on which Stable Diffusion 3's transformer is checked."""

import numpy as np

from publisher.arrays import Arrays
from publisher.networks.probes import Feeder, Probe, noise, penultimate_state
from publisher.networks.transformer_checks import (
    noise_levels,
    noisy_latents,
    or_noise,
    text_outputs,
    transformer_checks,
)

_TIMESTEPS = 1000


def _inputs(source: Feeder, component: str, probe: Probe) -> Arrays:
    """CLIP's states come first, filled up with zeros to the width of T5's."""
    config, texts = source.settings(component), text_outputs(source, probe)
    clips, width = [text for text in texts if "text_embeds" in text], config.context_width
    is_whole = probe.tokens == source.geometry.long_prompt_length
    length = source.geometry.prompt_length if is_whole else probe.tokens // 2
    short = (
        np.concatenate([*map(penultimate_state, clips)], axis=-1)
        if clips
        else noise(probe.batch, length, width)
    )
    short = np.pad(short[:, :length], ((0, 0), (0, 0), (0, width - short.shape[-1])))
    long = [text["last_hidden_state"] for text in texts if "text_embeds" not in text]
    return {
        "hidden_states": noisy_latents(source, component, probe),
        "encoder_hidden_states": np.concatenate(
            [short, or_noise(long, probe.batch, probe.tokens, width)], axis=1
        ),
        "pooled_projections": or_noise(
            [text["text_embeds"] for text in clips], probe.batch, config.pooled_width
        ),
        "timestep": noise_levels(probe) * _TIMESTEPS,
    }


CHECK_INPUTS = transformer_checks(_inputs)
