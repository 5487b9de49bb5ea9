"""How Qwen3 is called as a text encoder. Its graph ends at the last hidden state that its pipeline reads."""

import inspect
from functools import partial
from typing import Any

import torch
import transformers

from publisher.graph.emitter import FP32, INT64
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.dividing import divide_results, note_wide_stream, restore_in_fp32
from publisher.networks.fused_layers import use_fused_layers
from publisher.networks.input_sizes import batch_size, long_prompt_length, places
from publisher.networks.qwen3_text.fields import Qwen3Fields
from publisher.networks.rotary_positions import rotary_tables, rotated, with_globals
from publisher.networks.skeleton import TorchNetwork
from publisher.schedulers import Config
from publisher.template import GraphSpec

# Each of the two layers of the feed-forward branch takes this share.
_DIVISOR = 4


def _construct(class_name: str, config: Config) -> Any:
    """With no head, whatever the class: pipelines read only hidden states."""
    module = transformers.Qwen3Model(transformers.Qwen3Config.from_dict(config))
    with torch.device("cpu"):
        # Its frequencies are in no checkpoint.
        module.rotary_emb = type(module.rotary_emb)(module.config)
    return module


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    shape = (batch_size(spec, sizes), long_prompt_length(spec, sizes))
    return [Input("input_ids", shape, INT64), Input("attention_mask", shape, INT64)]


def _encode(module: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
    result = module(
        input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True, use_cache=False
    )
    names = Qwen3Fields.model_construct(**module.config.to_dict()).output_names
    return {name: result.hidden_states[depth] for depth, name in names.items()}


def _with_causal_mask(module: Any, arguments: Any, named: dict[str, Any]) -> Any:
    """transformers would look at the mask's values to choose how to make it."""
    mask = named["attention_mask"].float()
    order = places(mask.shape[1]).float()
    allowed = mask[:, None, None, :].masked_fill(order[None, :] > order[:, None], 0) > 0
    return arguments, named | {"attention_mask": {"full_attention": allowed}}


def _rotate(query: torch.Tensor, key: torch.Tensor, *tables: torch.Tensor) -> list[torch.Tensor]:
    cos, sin = tables
    return [
        rotated(each.transpose(1, 2), (cos, sin), interleaved=False).transpose(1, 2) for each in (query, key)
    ]


def _prepare(tracer: Tracer, module: Any) -> None:
    use_fused_layers(tracer, module)
    config = module.config
    module.register_forward_pre_hook(_with_causal_mask, with_kwargs=True)
    module.rotary_emb.forward = lambda x, positions: rotary_tables(
        places(x.shape[1])[:, None], [config.head_dim], config.rope_parameters["rope_theta"]
    )
    for layer in module.layers:
        forward = with_globals(inspect.unwrap(type(layer.self_attn).forward), apply_rotary_pos_emb=_rotate)
        layer.self_attn.forward = partial(forward, layer.self_attn)
    if tracer.spec.precision == "fp16":
        divide_results(tracer, module, _DIVISOR, "*.up_proj", "*.down_proj")
        divide_results(tracer, module, _DIVISOR**2, "*.o_proj")
        restore_in_fp32(module, _DIVISOR**2, "*.o_proj", "*.down_proj")
        note_wide_stream(tracer, _DIVISOR**2)


NETWORK = TorchNetwork(
    # Its outputs are its residual stream, in which the first token's numbers come near the end of fp16.
    calls={"text_encoder": Call(_encode, _inputs, _prepare, output_type=FP32)},
    construct=_construct,
    stored_name=lambda class_name, name: f"model.{name}",
)
