"""How a ControlNet is called. OnnxStack and TensorStack bind its inputs and outputs in this order."""

from collections.abc import Sequence
from typing import Any

import torch

from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.networks.controlnet.fields import ControlNetFields
from publisher.networks.skeleton import TorchNetwork
from publisher.networks.unet.calls import note_guided_input, step_arguments, step_inputs
from publisher.networks.unet.fields import residual_shapes
from publisher.template import GraphSpec


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    config = ControlNetFields.model_construct(**spec.config)
    step = step_inputs(spec, config, sizes)
    batch, _, *sides = step[0].shape
    picture = (batch, config.conditioning_channels, *(side * config.pixels_per_latent for side in sides))
    return [*step, Input("controlnet_cond", picture), Input("conditioning_scale", (1,))]


def named_residuals(module: Any, sample: torch.Tensor, result: Sequence[Any]) -> dict[str, torch.Tensor]:
    """diffusers' result as the UNet's graph takes it. A residual that was pooled gets its whole size back."""
    shapes = residual_shapes(ControlNetFields.model_construct(**module.config), sample.shape)
    return {
        name: each.expand(shapes[name]) for name, each in zip(shapes, [*result[0], result[1]], strict=True)
    }


def _control(module: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    return named_residuals(module, inputs["sample"], module(**step_arguments(inputs), return_dict=False))


NETWORK = TorchNetwork(calls={"control": Call(_control, _inputs, note_guided_input)})
