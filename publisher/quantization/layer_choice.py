"""Chooses the layers to quantize: the most work for a given error."""

import math

from publisher.template import ActivationGrids, Frozen, GraphSpec

DEFAULT_PROMPTS = (
    "a photograph of a red fox in a snowy forest at dawn, sharp focus",
    "portrait of a woman in a neon-lit street, anime illustration, vivid colours",
)
# Predicted relative errors, tried in turn until the gate is passed. Measured ones run up to a third higher.
ERROR_BUDGETS = (0.042, 0.03, 0.02)


class MeasuredLayer(Frozen):
    """`effect` is what quantizing it adds to the output's squared relative error; `work` counts products."""

    grids: ActivationGrids
    effect: float
    work: int


class Calibration(Frozen):
    layers: dict[str, MeasuredLayer]


def _snapped(number: float, per_octave: int) -> float:
    """Rounded up to a coarse scale, so that the last bits of a measurement do not reach the artifact."""
    return float(2 ** (math.ceil(math.log2(number) * per_octave) / per_octave)) if number > 0 else 0.0


def grid_for(lowest: float, highest: float, *, calibrated: bool = False) -> tuple[float, int]:
    """The uint8 step and zero point that cover a range and zero."""
    below, above = (_snapped(end, 8) if calibrated else max(end, 0) for end in (-lowest, highest))
    step = max(below + above, 1e-6) / 255
    return float(step), round(below / step)


def quantized(spec: GraphSpec, calibration: Calibration, budget: float) -> tuple[GraphSpec, str]:
    """The spec with its layers chosen, and a sentence on them for the card."""
    layers, chosen, spent = calibration.layers, {}, 0.0
    effects = {name: _snapped(layer.effect, 4) for name, layer in layers.items()}
    for name in sorted(layers, key=lambda name: (effects[name] / layers[name].work, name)):
        if spent + effects[name] <= budget**2 and not spec.keeps_in_fp32(name):
            chosen[name], spent = layers[name].grids, spent + effects[name]
    share = sum(layers[name].work for name in chosen) / sum(layer.work for layer in layers.values())
    sentence = (
        f"{len(chosen)} of {len(layers)} layers, with {share:.0%} of their arithmetic, are int8. "
        "The others stay in fp32, as they would have changed the output most."
    )
    return spec.model_copy(update={"quantized": dict(sorted(chosen.items()))}), sentence
