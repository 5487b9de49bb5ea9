"""Chooses the number by which a VAE's residual stream is divided in fp16; see `rescaling.py`."""

import numpy as np

from publisher.checkpoint import Network
from publisher.template import GraphSpec

# What SDXL's VAE needs.
LARGEST_DIVISOR = 128
_DIVISORS = (LARGEST_DIVISOR, 64, 32, 16, 8)
# Eight times the smallest normal fp16 number.
_SMALLEST_TYPICAL_WEIGHT = 2**-11


def _divisor(vae: Network, half: str) -> int:
    """As much room as the weights can give before they turn subnormal, which some GPUs flush to zero.

    Activations grow with the weights: SDXL's gets 128 for a peak of 400,000, and SD1.5's 32 for 2,000.
    """
    tensor = vae.tensors.get(f"{half}.mid_block.resnets.0.conv2.weight")
    typical = float(np.median(np.abs(tensor.read().reshape(-1)[::7].astype(np.float32)))) if tensor else 0
    return next((each for each in _DIVISORS if typical / each >= _SMALLEST_TYPICAL_WEIGHT), _DIVISORS[-1])


def with_residual_divisor(spec: GraphSpec, vae: Network) -> GraphSpec:
    if spec.precision != "fp16":
        return spec
    return spec.model_copy(update={"residual_divisor": _divisor(vae, spec.role)})
