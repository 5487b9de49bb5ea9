"""How the safety checker is called, with the names of inputs and outputs that diffusers needs."""

from typing import Any

import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker, cosine_distance

from publisher.graph.tracing.operand import CHANNELS_FIRST
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.input_sizes import batch_size, picture_sides
from publisher.networks.kinds import settings_of
from publisher.networks.skeleton import TorchNetwork
from publisher.template import GraphSpec


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    batch, side = batch_size(spec, sizes), settings_of(spec.class_name, spec.config).image_size
    return [
        Input("clip_input", (batch, 3, side, side)),
        Input("images", (batch, *picture_sides(spec, sizes), 3)),
    ]


def _screen(module: Any, clip_input: torch.Tensor, images: torch.Tensor) -> dict[str, torch.Tensor]:
    seen: list[torch.Tensor] = []
    with module.visual_projection.register_forward_hook(lambda layer, inputs, output: seen.append(output)):
        shown, flags = module.forward_onnx(clip_input, images.clone())
    (embeds,) = seen
    return {
        "out_images": shown,
        "has_nsfw_concepts": flags,
        "image_embeds": embeds,
        "special_margins": cosine_distance(embeds, module.special_care_embeds)
        - module.special_care_embeds_weights,
        "concept_margins": cosine_distance(embeds, module.concept_embeds) - module.concept_embeds_weights,
    }


def _prepare(tracer: Tracer, module: Any) -> None:
    # It has one convolution, which is not worth a weights file for each layout.
    tracer.image_order = CHANNELS_FIRST


NETWORK = TorchNetwork(
    calls={
        # The outputs are only flags, which would hide most wrong weights from the checks.
        "safety_checker": Call(
            _screen, _inputs, _prepare, inner=("image_embeds", "special_margins", "concept_margins")
        )
    },
    construct=lambda class_name, config: StableDiffusionSafetyChecker(
        transformers.CLIPConfig.from_dict(config)
    ),
    # Files keep a level that transformers' module has lost.
    stored_name=lambda class_name, name: f"vision_model.{name}" if name.startswith("vision_model.") else name,
)
