"""How Stable Diffusion 3's transformer is called, with the names of inputs and outputs that optimum needs."""

from functools import partial
from typing import Any

import torch

from publisher.errors import BuildError
from publisher.graph.emitter import FP32
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.dividing import STREAM_DIVISOR, divide_parameters, divide_stream
from publisher.networks.flux_transformer.calls import denoise
from publisher.networks.fused_layers import use_fused_layers
from publisher.networks.input_sizes import batch_size, latent_sides, long_prompt_length, places
from publisher.networks.sd3_transformer.fields import Sd3Fields
from publisher.networks.skeleton import TorchNetwork
from publisher.template import GraphSpec


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    config, geometry = Sd3Fields.model_construct(**spec.config), spec.geometry
    largest = config.pos_embed_max_size * config.patch_size * geometry.pixels_per_latent
    if spec.size and max(spec.size) > largest:
        raise BuildError(f"`size` has a side of {max(spec.size)}, and this model takes at most {largest}.")
    batch = batch_size(spec, sizes, geometry.rows_per_picture)
    length = long_prompt_length(spec, sizes, before=geometry.prompt_length)
    return [
        Input(
            "hidden_states",
            (batch, config.in_channels, *latent_sides(spec, sizes, multiple_of=config.patch_size)),
        ),
        Input("encoder_hidden_states", (batch, length, config.context_width)),
        Input("pooled_projections", (batch, config.pooled_width)),
        Input("timestep", (batch,), FP32),
    ]


def _middle_positions(embedding: Any, height: Any, width: Any) -> torch.Tensor:
    """The middle of the table of positions, looked up with no copy of the rest. A larger picture fails."""
    side = embedding.pos_embed_max_size

    def middle(latents: Any) -> torch.Tensor:
        count = latents // embedding.patch_size
        # Half of the margin, rounded down, with no negative number to divide.
        return places(side)[places(count) + (side // 2 - (count + 1 - side % 2) // 2)]

    rows = (middle(height)[:, None] * side + middle(width)[None, :]).reshape(1, -1)
    return torch.nn.functional.embedding(rows, embedding.pos_embed.reshape(side**2, -1))


def _prepare(tracer: Tracer, module: Any) -> None:
    use_fused_layers(tracer, module)
    module.pos_embed.cropped_pos_embed = partial(_middle_positions, module.pos_embed)
    divide_stream(
        tracer,
        module,
        writers=("pos_embed.proj", "context_embedder", "*.to_out.0", "*.to_add_out", "*.net.2"),
    )
    if tracer.spec.precision == "fp16":
        divide_parameters(tracer, module, STREAM_DIVISOR, "pos_embed.pos_embed")


NETWORK = TorchNetwork(calls={"denoiser": Call(denoise, _inputs, _prepare)})
