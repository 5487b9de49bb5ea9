"""The fields of the config of T5's encoder."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from publisher.networks.config_fields import Fraction, Positive, Width, WrongField
from publisher.networks.transformer_fields import Heads, HeadSize, LargeTransformerFields, Layers


class T5Fields(LargeTransformerFields):
    # The most tokens that diffusers' pipelines give it.
    prompt_length: ClassVar[int] = 512
    pooled_width: ClassVar[None] = None

    vocab_size: Annotated[int, Field(ge=3, le=2**20)] = 32128
    d_model: Width = 512
    d_kv: HeadSize = 64
    d_ff: Width = 2048
    num_layers: Layers = 6
    num_heads: Heads = 8
    relative_attention_num_buckets: Annotated[int, Field(ge=4, le=1024)] = 32
    relative_attention_max_distance: Annotated[int, Field(ge=2, le=4096)] = 128
    layer_norm_epsilon: Annotated[Positive, Field(le=1)] = 1e-6
    dropout_rate: Fraction = 0.1
    # That of T5 1.1, which all these pipelines use.
    feed_forward_proj: Literal["gated-gelu", "relu"] = "relu"
    dense_act_fn: Literal["gelu_new"] = "gelu_new"
    is_gated_act: Literal[True] = True

    @property
    def state_width(self) -> int:
        return self.d_model

    def faults(self) -> Iterator[WrongField]:
        if self.feed_forward_proj != "gated-gelu":
            yield "feed_forward_proj", "it must be gated-gelu, as in T5 1.1"
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 4:
            yield "relative_attention_max_distance", "it is too small for relative_attention_num_buckets"
