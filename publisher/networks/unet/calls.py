"""How a UNet is called, with the names of inputs and outputs that optimum and diffusers need."""

from typing import Any

import torch

from publisher.graph.emitter import FP32, INT64
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.input_sizes import batch_size, latent_sides, prompt_length
from publisher.networks.skeleton import TorchNetwork
from publisher.networks.unet.fields import (
    ADDED_CONDITIONS,
    DownPathFields,
    UnetFields,
    residual_names,
    residual_shapes,
)
from publisher.template import GraphSpec


def step_inputs(spec: GraphSpec, config: DownPathFields, sizes: RunTimeSizes) -> list[Input]:
    """The inputs of one denoising step."""
    batch, pooled = batch_size(spec, sizes, spec.geometry.rows_per_picture), spec.geometry.pooled_width
    inputs = [
        Input("sample", (batch, config.in_channels, *latent_sides(spec, sizes))),
        # Near 1000, fp16 has a step of a half, which is half a radian at the embedding's top frequency.
        Input("timestep", (1 if spec.batch else sizes.named("steps"),), INT64 if spec.int64_inputs else FP32),
        Input("encoder_hidden_states", (batch, prompt_length(spec, sizes), config.context_width)),
    ]
    if config.addition_embed_type:
        inputs += [
            Input("text_embeds", (batch, pooled)),
            Input("time_ids", (batch, config.count_time_ids(pooled))),
        ]
    if config.time_cond_proj_dim:
        inputs.append(Input("timestep_cond", (batch, config.time_cond_proj_dim)))
    return inputs


def step_arguments(inputs: dict[str, Any]) -> dict[str, Any]:
    """A step's inputs as diffusers takes them."""
    added = {name: tensor for name, tensor in inputs.items() if name in ADDED_CONDITIONS}
    return {name: tensor for name, tensor in inputs.items() if name not in added} | {
        "added_cond_kwargs": added,
        # Before all else, so that the graph can be given fractions by a change of its input's type alone.
        "timestep": inputs["timestep"].float(),
    }


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    return step_inputs(spec, UnetFields.model_construct(**spec.config), sizes)


def _denoise(module: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    return {"out_sample": module(**step_arguments(inputs)).sample}


def _controlled_inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    step = _inputs(spec, sizes)
    shapes = residual_shapes(UnetFields.model_construct(**spec.config), step[0].shape)
    return [*step, *(Input(name, shape) for name, shape in shapes.items())]


def _denoise_controlled(module: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    *down, middle = map(inputs.pop, residual_names(UnetFields.model_construct(**module.config)))
    return _denoise(
        module, **inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle
    )


def note_guided_input(tracer: Tracer, module: Any) -> None:
    """SDXL's first layer reads the prompt already, through its time embedding."""
    if tracer.spec.geometry.rows_per_picture == 2 and not module.config.addition_embed_type:
        tracer.guided_input = "encoder_hidden_states"


def _prepare(tracer: Tracer, module: Any) -> None:
    note_guided_input(tracer, module)
    # The UNet asks whether a side is uneven, and if so tells each upsampler its size, which is always right.
    # The upsampler asks whether its image is huge, only to make it contiguous.
    tracer.branches = {"UNet2DConditionModel": True, "Upsample2D": False}
    tracer.upsampling_groups = 1


NETWORK = TorchNetwork(
    calls={
        "denoiser": Call(_denoise, _inputs, _prepare),
        "controlled_denoiser": Call(_denoise_controlled, _controlled_inputs, _prepare),
    }
)
