"""How Z-Image's transformer is called, with the inputs that optimum-intel gives it; see `padding.py`."""

from typing import Any

import torch

from publisher.graph.emitter import FP32, INT32
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.dividing import (
    STREAM_DIVISOR,
    divide_parameters,
    divide_results,
    divide_stream,
    expect_divided_inputs,
)
from publisher.networks.fused_layers import use_fused_layers
from publisher.networks.input_sizes import batch_size, free_tokens, latent_sides, long_prompt_length
from publisher.networks.skeleton import TorchNetwork
from publisher.networks.z_image_transformer.batched_forward import RotatingProcessor, denoise
from publisher.networks.z_image_transformer.fields import ZImageFields
from publisher.networks.z_image_transformer.padding import rounded_up
from publisher.template import GraphSpec

# For each norm at the end of a branch: the branch's two layers, and what each of them is divided by.
_BRANCHES = {
    "*.attention_norm2": (("*.to_v", "*.to_out.0"), 8),
    "*.ffn_norm2": (("*.w3", "*.w2"), 32),
}


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    config, batch = ZImageFields.model_construct(**spec.config), batch_size(spec, sizes)
    height, width = latent_sides(spec, sizes, multiple_of=config.latents_per_token)
    tokens = (
        rounded_up(height * width // config.latents_per_token**2)
        if spec.size
        else free_tokens(spec, sizes, "picture_tokens", config.latents_per_token)
    )
    length = long_prompt_length(spec, sizes)
    return [
        Input("hidden_states", (batch, config.in_channels, height, width)),
        Input("timestep", (batch,), FP32),
        # Qwen3's states come near the end of fp16.
        Input("encoder_hidden_states", (batch, length, config.context_width), FP32),
        Input("encoder_attention_mask", (batch, length), FP32),
        Input("txt_ids", (batch, length, 3), INT32),
        Input("img_ids", (batch, tokens, 3), INT32),
    ]


def _denoise_lists(module: Any, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
    """diffusers makes its own positions."""
    pairs = zip(inputs["encoder_hidden_states"], inputs["encoder_attention_mask"], strict=True)
    captions = [states[mask == 0] for states, mask in pairs]
    frames = module(list(inputs["hidden_states"][:, :, None]), inputs["timestep"], captions).sample
    return {"out_hidden_states": torch.stack(frames)[:, :, 0]}


def _fit_fp16(tracer: Tracer, module: Any) -> None:
    """Its branches reach millions, and each ends in a norm."""
    for norm, (layers, divisor) in _BRANCHES.items():
        divide_results(tracer, module, divisor, *layers)
        expect_divided_inputs(module, divisor**2, norm)
    tracer.safeguards.add(
        "Each branch's result is divided to fit fp16, which the norm after it undoes exactly."
    )
    divide_stream(tracer, module, writers=("all_x_embedder.*", "cap_embedder.1", *_BRANCHES))
    divide_parameters(tracer, module, STREAM_DIVISOR, "*_pad_token")
    expect_divided_inputs(module, STREAM_DIVISOR, "*.attention_norm1", "*.ffn_norm1")


def _prepare(tracer: Tracer, module: Any) -> None:
    use_fused_layers(tracer, module)
    for block in (*module.noise_refiner, *module.context_refiner, *module.layers):
        block.attention.processor = RotatingProcessor()
    if tracer.spec.precision == "fp16":
        _fit_fp16(tracer, module)


NETWORK = TorchNetwork(calls={"denoiser": Call(denoise, _inputs, _prepare, reference=_denoise_lists)})
