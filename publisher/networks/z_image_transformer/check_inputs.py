"""The inputs on which Z-Image's transformer is checked."""

from publisher.arrays import Arrays
from publisher.networks.probes import Feeder, Probe
from publisher.networks.transformer_checks import (
    noise_levels,
    noisy_latents,
    or_noise,
    text_outputs,
    transformer_checks,
)
from publisher.networks.z_image_transformer.padding import padded_inputs


def _inputs(source: Feeder, component: str, probe: Probe) -> Arrays:
    """The first caption is the longest, so that the others have places which are not attended to."""
    texts = [text["last_hidden_state"] for text in text_outputs(source, probe)]
    states = or_noise(texts, probe.batch, probe.tokens, source.settings(component).context_width)
    captions = [caption[: max(probe.tokens // (1 + 2 * row), 1)] for row, caption in enumerate(states)]
    return {
        "hidden_states": noisy_latents(source, component, probe),
        "timestep": 1 - noise_levels(probe),
        **padded_inputs(captions, probe.height, probe.width),
    }


CHECK_INPUTS = transformer_checks(_inputs)
