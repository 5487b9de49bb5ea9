"""Fits a VAE's residual stream into fp16 without changing what the VAE computes.

Only GroupNorms read the stream for anything but more stream, so all that writes to it can be divided.
"""

from typing import Any

from publisher.graph.tracing.tracer import Tracer
from publisher.networks.autoencoder_kl.residual_divisor import LARGEST_DIVISOR
from publisher.networks.dividing import (
    divide_parameters,
    divide_results,
    expect_divided_inputs,
    note_divided_stream,
)

_WRITERS = ("conv_in", "*.conv2", "*.to_out.0")
# These layers map stream to stream, so their input is already divided.
_CARRIED_BIASES = ("*.conv_shortcut.bias", "*samplers.0.conv.bias")
_READERS = ("*.norm1", "*.group_norm", "conv_norm_out")


def shrink_residual_stream(tracer: Tracer, half: Any) -> None:
    """Divide all that writes to the stream of the VAE's encoder or decoder by the spec's divisor."""
    divisor = tracer.spec.residual_divisor
    if divisor > 1:
        divide_results(tracer, half, divisor, *_WRITERS)
        divide_parameters(tracer, half, divisor, *_CARRIED_BIASES)
        expect_divided_inputs(half, divisor, *_READERS)
        note_divided_stream(tracer, divisor)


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
