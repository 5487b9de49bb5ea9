"""The inputs on which the safety checker is checked."""

import numpy as np

from publisher.arrays import Arrays
from publisher.networks.probes import CheckInputs, Feeder, Probe, picture_probes, pictures, pictures_for
from publisher.template import GraphSpec


def _probes(spec: GraphSpec, fixed_batch: int | None, native_side: int | None) -> list[Probe]:
    """What it looks at has one size, so one probe will do."""
    return picture_probes(spec, fixed_batch, None) if spec.size else [Probe(fixed_batch or 2, 9, 11)]


def _pictures(source: Feeder, component: str, probe: Probe) -> Arrays:
    side = source.settings(component).image_size
    images = pictures_for(source, probe).transpose(0, 2, 3, 1) / 2 + 0.5
    return {"clip_input": pictures(probe.batch, side, side) * 2, "images": np.ascontiguousarray(images)}


CHECK_INPUTS = {"safety_checker": CheckInputs(_probes, _pictures, measured="image_embeds")}
