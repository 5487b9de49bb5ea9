"""The fields of the config of CLIP's text encoder."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.config_fields import (
    Activation,
    ConfigFields,
    Fraction,
    Numeral,
    Positive,
    Width,
    WrongField,
)

# The published fields of every CLIP config that no build checks.
CLIP_EXTRAS = "model_type initializer_factor initializer_range"


class ClipTowerFields(ConfigFields):
    hidden_size: Width = 512
    intermediate_size: Width = 2048
    projection_dim: Width = 512
    num_attention_heads: Width = 8
    num_hidden_layers: Annotated[int, Field(ge=1, le=128)] = 12
    hidden_act: Literal["quick_gelu", Activation] = "quick_gelu"
    layer_norm_eps: Annotated[Positive, Field(le=1)] = 1e-5
    attention_dropout: Fraction = 0
    id2label: dict[Numeral, str] | None = None

    def faults(self) -> Iterator[WrongField]:
        if self.hidden_size % self.num_attention_heads:
            yield (
                "num_attention_heads",
                f"{self.num_attention_heads} does not divide hidden_size, {self.hidden_size}",
            )


class TextEncoderFields(ClipTowerFields):
    vocab_size: Annotated[int, Field(ge=3, le=2**20)] = 49408
    max_position_embeddings: Annotated[int, Field(ge=16, le=4096)] = 77
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    eos_token_id: Annotated[int, Field(ge=0)] = 49407

    @property
    def prompt_length(self) -> int:
        return self.max_position_embeddings

    @property
    def state_width(self) -> int:
        return self.hidden_size

    @property
    def pooled_width(self) -> int:
        return self.projection_dim
