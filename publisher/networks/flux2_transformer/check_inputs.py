"""The inputs on which FLUX.2's transformer is checked."""

import numpy as np

from publisher.arrays import Arrays
from publisher.networks.flux_transformer.check_inputs import packed, picture_positions
from publisher.networks.probes import Feeder, Probe, cycled
from publisher.networks.transformer_checks import (
    noise_levels,
    noisy_latents,
    or_noise,
    text_outputs,
    transformer_checks,
)


def _inputs(source: Feeder, component: str, probe: Probe) -> Arrays:
    config = source.settings(component)
    states = [
        text[f"hidden_states.{depth}"]
        for encoder, text in zip(source.components("text_encoder"), text_outputs(source, probe), strict=True)
        for depth in source.settings(encoder).read_depths
    ]
    picture = picture_positions(probe, config.position_axes)
    # The pipeline sets the tokens of a reference picture apart by their first number.
    picture[len(picture) // 2 :, 0] = 10
    words = np.pad(np.arange(probe.tokens)[:, None], ((0, 0), (config.position_axes - 1, 0)))
    return {
        "hidden_states": packed(noisy_latents(source, component, probe)),
        "encoder_hidden_states": or_noise(states, probe.batch, probe.tokens, config.context_width),
        "timestep": noise_levels(probe),
        "img_ids": cycled([picture], probe.batch),
        "txt_ids": cycled([words], probe.batch),
    }


CHECK_INPUTS = transformer_checks(_inputs)
