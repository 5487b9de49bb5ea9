"""How a VAE's halves are called, with the names of inputs and outputs that optimum and diffusers need."""

from typing import Any

import torch

from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.autoencoder_kl.rescaling import shrink_residual_stream, widen_encoder_attention
from publisher.networks.input_sizes import batch_size, latent_sides, picture_sides
from publisher.networks.kinds import settings_of
from publisher.networks.skeleton import TorchNetwork
from publisher.template import GraphSpec


def encoder_inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    channels = settings_of(spec.class_name, spec.config).in_channels
    return [Input("sample", (batch_size(spec, sizes), channels, *picture_sides(spec, sizes, "sample_")))]


def decoder_inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    channels = settings_of(spec.class_name, spec.config).latent_channels
    return [
        Input("latent_sample", (batch_size(spec, sizes), channels, *latent_sides(spec, sizes, "latent_")))
    ]


def _encode(module: Any, sample: torch.Tensor) -> dict[str, torch.Tensor]:
    distribution = module.encode(sample).latent_dist
    return {"latent_sample": distribution.mean, "latent_parameters": distribution.parameters}


def is_encoder_output(spec: GraphSpec, name: str) -> bool:
    """OpenVINO GenAI takes an encoder with one output only."""
    return not (spec.for_ir and name == "latent_sample")


def decode(module: Any, latent_sample: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"sample": module.decode(latent_sample).sample}


def _prepare_encoder(tracer: Tracer, module: Any) -> None:
    shrink_residual_stream(tracer, module.encoder)
    widen_encoder_attention(tracer, module.encoder)


def _prepare_decoder(tracer: Tracer, module: Any) -> None:
    shrink_residual_stream(tracer, module.decoder)
    # The upsampler asks whether its image is huge, only to make it contiguous.
    tracer.branches = {"Upsample2D": False}
    # The decoder's images set a pipeline's peak memory.
    tracer.upsampling_groups = 4


NETWORK = TorchNetwork(
    calls={
        "encoder": Call(_encode, encoder_inputs, _prepare_encoder, is_encoder_output),
        "decoder": Call(decode, decoder_inputs, _prepare_decoder),
    },
    magnifies_rounding={"encoder": "encoder.mid_block"},
)
