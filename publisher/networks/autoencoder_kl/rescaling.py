"""Fits a VAE's residual stream into fp16 without changing what the VAE computes.

Only GroupNorms read the stream for anything but more stream, and a GroupNorm does not see a common factor
once its epsilon is divided by that factor's square. So all that writes to the stream can be divided by it.
"""

from typing import Any

from publisher.graph.tracing.tracer import Tracer
from publisher.networks.autoencoder_kl.residual_divisor import LARGEST_DIVISOR

_WRITERS = ("conv_in", "conv2", "to_out.0")
# These map stream to stream, so their input is already divided.
_CARRIERS = ("conv_shortcut", "samplers.0.conv")
_READERS = ("norm1", "group_norm", "conv_norm_out")


def shrink_residual_stream(tracer: Tracer, half: Any) -> None:
    """Divide all that writes to the stream of the VAE's encoder or decoder by the spec's divisor."""
    divisor = tracer.spec.residual_divisor
    if divisor == 1:
        return
    for name, module in half.named_modules():
        if name.endswith(_READERS):
            module.eps /= divisor**2
        elif name.endswith(_WRITERS + _CARRIERS):
            for parameter in (module.weight, module.bias) if name.endswith(_WRITERS) else (module.bias,):
                tracer.weights[parameter] = tracer.weights[parameter].scale(1 / divisor)
    tracer.safeguards.add(
        f"The residual stream is divided by {divisor} to fit fp16. The norms undo this exactly, "
        "so the function and its source weights are the same."
    )


def widen_encoder_attention(tracer: Tracer, encoder: Any) -> None:
    """Move the encoder's attention to fp32, and for SDXL's VAE the blocks before it too.

    In SDXL's encoder the attention scores pass 100,000, where no rescaling reaches them. Softmax then
    picks a single key, and rounding in the blocks before it changes which.
    """
    block = encoder.mid_block
    if tracer.spec.residual_divisor == 1 or (attention := block.attentions[0]) is None:
        return
    if tracer.spec.residual_divisor < LARGEST_DIVISOR:
        attention.upcast_attention = True
    else:
        tracer.compute_in_fp32(encoder.down_blocks[-1], block)
        tracer.safeguards.add(
            "The attention, whose scores can pass the end of fp16, and the blocks just before it compute in "
            "fp32 from fp16 weights."
        )
