"""The graph of Qwen3 in a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from publisher.errors import PublisherError
from publisher.networks.graph_module import GraphModule, Note, Runner, refuse_arguments, watch
from publisher.networks.qwen3_text.fields import Qwen3Fields
from publisher.schedulers import Config


@dataclass(frozen=True)
class HiddenStates:
    """transformers' tuple of `count` hidden states, of which a graph gives only some."""

    by_depth: Mapping[int, torch.Tensor]
    count: int

    def __getitem__(self, index: int) -> torch.Tensor:
        depth = index + self.count if index < 0 else index
        if depth not in self.by_depth:
            raise PublisherError(
                f"The text encoder's graph does not give hidden state {index}, which this model never reads."
            )
        return self.by_depth[depth]


def _needed_length(fields: Qwen3Fields, attention_mask: torch.Tensor) -> int:
    """No token sees those after it, so padding whose states the pipeline drops need not be run.

    Z-Image's pipeline, which reads one layer, drops them. klein's gives them to its transformer.
    """
    if len(fields.read_depths) > 1:
        return attention_mask.shape[1]
    return int(attention_mask.any(dim=0).nonzero().max()) + 1


class Qwen3Encoder(GraphModule):
    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(SimpleNamespace(**config), graphs)
        self.fields = Qwen3Fields.model_construct(**config)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        output_hidden_states: bool = True,
        use_cache: bool = False,
        **others: Any,
    ) -> Any:
        refuse_arguments("text encoder", {"use_cache": use_cache or None, **others})
        given = input_ids.shape[1]
        length = given if self.fixed_length("text_encoder", "input_ids") else None
        length = length or _needed_length(self.fields, attention_mask)
        outputs = self.run(
            "text_encoder", input_ids=input_ids[:, :length], attention_mask=attention_mask[:, :length].long()
        )
        states = {
            depth: torch.nn.functional.pad(outputs[name], (0, 0, 0, given - length))
            for depth, name in self.fields.output_names.items()
            if name in outputs
        }
        return SimpleNamespace(hidden_states=HiddenStates(states, self.fields.num_hidden_layers + 1))

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        fields = Qwen3Fields.model_construct(**module.config.to_dict())
        names = fields.output_names

        def noting(result: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, **others: Any) -> None:
            tensors = {"input_ids": input_ids, "attention_mask": attention_mask.long()}
            tensors |= {names[depth]: result.hidden_states[depth] for depth in fields.read_depths}
            length = _needed_length(fields, attention_mask)
            note("text_encoder", **{name: each[:, :length] for name, each in tensors.items()})

        watch(module, "forward", noting)


STAND_IN = Qwen3Encoder
