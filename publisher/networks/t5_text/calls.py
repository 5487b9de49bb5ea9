"""How T5's encoder is called. Pipelines give it no mask, so it attends to its padding too."""

from typing import Any

import torch
import transformers

from publisher.graph.emitter import INT64
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.dividing import divide_results, note_wide_stream, restore_in_fp32
from publisher.networks.fused_layers import use_fused_layers
from publisher.networks.input_sizes import batch_size, long_prompt_length, places
from publisher.networks.skeleton import TorchNetwork
from publisher.schedulers import Config
from publisher.template import GraphSpec

# Each of the two layers of a branch takes this share, so that neither's weights turn subnormal.
_DIVISOR = 8


def _construct(class_name: str, config: Config) -> Any:
    module = transformers.T5EncoderModel(transformers.T5Config.from_dict(config))
    # transformers ties these only while it loads weights.
    module.encoder.embed_tokens = module.shared
    return module


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    return [Input("input_ids", (batch_size(spec, sizes), long_prompt_length(spec, sizes)), INT64)]


def _encode(module: Any, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"last_hidden_state": module(input_ids).last_hidden_state}


def _look_up_buckets(attention: Any) -> None:
    """A distance's bucket is a logarithm rounded down, which a GPU's last digit could change."""
    farthest = attention.relative_attention_max_distance
    distances = torch.arange(-farthest, farthest + 1)
    buckets = attention._relative_position_bucket(
        distances, True, attention.relative_attention_num_buckets, farthest
    )
    buckets = buckets.int()

    def bias(length: Any, *others: Any, **named: Any) -> Any:
        distance = (places(length)[None, :] - places(length)[:, None]).clamp(-farthest, farthest)
        return attention.relative_attention_bias(buckets[distance + farthest]).permute(2, 0, 1)[None]

    attention.compute_bias = bias


def _prepare(tracer: Tracer, module: Any) -> None:
    use_fused_layers(tracer, module)
    _look_up_buckets(module.encoder.block[0].layer[0].SelfAttention)
    if tracer.spec.precision == "fp16":
        divide_results(tracer, module, _DIVISOR, "*.v", "*.o", "*.wi_1", "*.wo")
        restore_in_fp32(module, _DIVISOR**2, "*.o", "*.wo")
        note_wide_stream(tracer, _DIVISOR**2)


NETWORK = TorchNetwork(calls={"text_encoder": Call(_encode, _inputs, _prepare)}, construct=_construct)
