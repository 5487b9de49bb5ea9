"""The fields of Qwen3's config."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from publisher.networks.config_fields import ConfigFields, Fraction, Levels, Positive, Width, WrongField
from publisher.networks.transformer_fields import Heads, HeadSize, LargeTransformerFields, Layers


class RopeFields(ConfigFields):
    rope_type: Literal["default"] = "default"
    rope_theta: Annotated[Positive, Field(ge=1)] = 10_000


class Qwen3Fields(LargeTransformerFields):
    pooled_width: ClassVar[None] = None

    vocab_size: Annotated[int, Field(ge=3, le=2**20)] = 151936
    hidden_size: Width = 4096
    intermediate_size: Width = 22016
    num_hidden_layers: Layers = 32
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads = 32
    head_dim: Annotated[HeadSize, Field(multiple_of=2)] = 128
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: Annotated[int, Field(ge=512)] = 32768
    rms_norm_eps: Annotated[Positive, Field(le=1)] = 1e-6
    attention_bias: bool = False
    attention_dropout: Fraction = 0
    use_sliding_window: Literal[False, None] = None
    rope_theta: Annotated[Positive, Field(ge=1)] = 10_000
    rope_scaling: RopeFields | None = None
    rope_parameters: RopeFields | None = None
    # Ours: the hidden states that its pipeline reads, from `Pipelines.text_layers`. The graph ends there.
    read_layers: Levels[int] = Field([-2])

    @property
    def prompt_length(self) -> int:
        return self.max_position_embeddings

    @property
    def read_depths(self) -> list[int]:
        """For each state that is read, the number of layers before it."""
        return [layer % (self.num_hidden_layers + 1) for layer in self.read_layers]

    @property
    def output_names(self) -> dict[int, str]:
        """The name of each state that the graph gives, by depth. optimum-intel finds one by position."""
        deepest = max(self.read_depths)
        if len(self.read_layers) == 1:
            return {deepest: "last_hidden_state"}
        return {depth: f"hidden_states.{depth}" for depth in range(deepest + 1)}

    @property
    def state_width(self) -> int:
        return self.hidden_size * len(self.read_layers)

    def faults(self) -> Iterator[WrongField]:
        if self.num_attention_heads % self.num_key_value_heads:
            yield "num_key_value_heads", f"it does not divide num_attention_heads, {self.num_attention_heads}"
        if (needed := max(map(abs, self.read_layers))) > self.num_hidden_layers:
            yield (
                "num_hidden_layers",
                f"it is {self.num_hidden_layers}, and the pipeline reads layer {needed}",
            )
