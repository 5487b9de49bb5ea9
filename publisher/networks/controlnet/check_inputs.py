"""The inputs on which a ControlNet is checked: the UNet's, and a picture."""

from dataclasses import replace

import numpy as np

from publisher.arrays import Arrays
from publisher.networks.probes import Feeder, Probe, cycled, pictures_for
from publisher.networks.unet.check_inputs import STEP, denoising_step
from publisher.networks.unet.fields import MID_RESIDUAL

# Not 1, which would pass a graph that ignores it.
_SCALE = 0.75


def _inputs(source: Feeder, component: str, probe: Probe) -> Arrays:
    picture = cycled(
        pictures_for(source, probe) / 2 + 0.5, source.settings(component).conditioning_channels, axis=1
    )
    steering = {"controlnet_cond": picture, "conditioning_scale": np.array([_SCALE], np.float32)}
    return denoising_step(source, component, probe) | steering


# The middle block's residual is the one that has passed through every layer.
CHECK_INPUTS = {"control": replace(STEP, make=_inputs, measured=MID_RESIDUAL, conditioning=None)}
