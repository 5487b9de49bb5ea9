"""How CLIP's text encoder is called, with the names of inputs and outputs that optimum and diffusers need."""

from typing import Any

import torch
import transformers

from publisher.graph.emitter import INT32, INT64
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.networks.input_sizes import batch_size, prompt_length
from publisher.networks.kinds import settings_of
from publisher.networks.skeleton import TorchNetwork
from publisher.schedulers import Config
from publisher.template import GraphSpec


def _construct(class_name: str, config: Config) -> Any:
    return getattr(transformers, class_name)(transformers.CLIPTextConfig.from_dict(config))


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    positions = settings_of(spec.class_name, spec.config).prompt_length
    shape = (batch_size(spec, sizes), prompt_length(spec, sizes, positions))
    return [Input("input_ids", shape, INT64 if spec.int64_inputs else INT32)]


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """transformers' result, with each hidden state under a name of its own."""
    outputs = dict(result)
    states = outputs.pop("hidden_states", ())
    return outputs | {f"hidden_states.{depth}": state for depth, state in enumerate(states)}


def _encode(module: Any, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return named_outputs(module(input_ids, output_hidden_states=True))


def _is_output(spec: GraphSpec, name: str) -> bool:
    return spec.geometry.reads_hidden_states or not name.startswith("hidden_states.")


NETWORK = TorchNetwork(
    calls={"text_encoder": Call(_encode, _inputs, is_output=_is_output)},
    construct=_construct,
    # Files keep a level that transformers' module has lost.
    stored_name=lambda class_name, name: f"text_model.{name}" if class_name == "CLIPTextModel" else name,
)
