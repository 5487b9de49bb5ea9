"""How FLUX.1's transformer is called, with the names of inputs and outputs that optimum needs."""

from typing import Any

import torch

from publisher.graph.emitter import FP32
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks import dividing
from publisher.networks.flux_transformer.fields import FluxFields, PackedTransformerFields
from publisher.networks.fused_layers import use_fused_layers
from publisher.networks.input_sizes import batch_size, free_tokens, latent_sides, long_prompt_length
from publisher.networks.rotary_positions import rotary_tables, rotated, with_globals
from publisher.networks.skeleton import TorchNetwork
from publisher.template import GraphSpec


def picture_tokens(spec: GraphSpec, sizes: RunTimeSizes) -> Any:
    side = PackedTransformerFields.latents_per_token
    if not spec.size:
        return free_tokens(spec, sizes, "packed_height_width", side)
    height, width = latent_sides(spec, sizes, multiple_of=side)
    return height * width // side**2


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    config, batch = FluxFields.model_construct(**spec.config), batch_size(spec, sizes)
    tokens, length = picture_tokens(spec, sizes), long_prompt_length(spec, sizes)
    return [
        Input("hidden_states", (batch, tokens, config.in_channels)),
        Input("encoder_hidden_states", (batch, length, config.context_width)),
        Input("pooled_projections", (batch, config.pooled_width)),
        # This and the guidance are multiplied by 1000, and then need more digits than fp16 has.
        Input("timestep", (batch,), FP32),
        Input("img_ids", (tokens, config.position_axes), FP32),
        Input("txt_ids", (length, config.position_axes), FP32),
        *([Input("guidance", (batch,), FP32)] if config.takes_guidance else []),
    ]


def denoise(module: Any, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"out_hidden_states": module(**inputs).sample}


def use_rotary_operation(module: Any) -> None:
    """For FLUX.1 and FLUX.2, whose attention processors call diffusers' `apply_rotary_emb`."""
    positions = module.pos_embed
    positions.forward = lambda ids: rotary_tables(ids, positions.axes_dim, positions.theta)
    for layer in module.modules():
        if processor := getattr(layer, "processor", None):
            call = with_globals(
                type(processor).__call__,
                apply_rotary_emb=lambda x, tables, sequence_dim: rotated(x, tables, interleaved=True),
            )
            layer.processor = type("RotatingProcessor", (type(processor),), {"__call__": call})()


def _prepare(tracer: Tracer, module: Any) -> None:
    use_fused_layers(tracer, module)
    use_rotary_operation(module)
    dividing.divide_stream(
        tracer,
        module,
        writers=("x_embedder", "context_embedder", "*.to_out.0", "*.to_add_out", "*.net.2", "*.proj_out"),
    )


NETWORK = TorchNetwork(calls={"denoiser": Call(denoise, _inputs, _prepare)})
