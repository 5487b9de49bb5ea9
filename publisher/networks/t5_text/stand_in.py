"""The graph of T5's encoder in a pipeline."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from publisher.networks.graph_module import GraphModule, Note, Runner, first, refuse_arguments, watch
from publisher.schedulers import Config


class T5Encoder(GraphModule):
    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(SimpleNamespace(**config), graphs)

    def forward(self, input_ids: torch.Tensor, output_hidden_states: bool = False, **others: Any) -> Any:
        refuse_arguments("text encoder", {"output_hidden_states": output_hidden_states or None, **others})
        states: Any = first(self.run("text_encoder", input_ids=input_ids))
        return BaseModelOutput(last_hidden_state=states)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        def noting(result: Any, input_ids: torch.Tensor, **others: Any) -> None:
            note("text_encoder", input_ids=input_ids, last_hidden_state=result[0])

        watch(module, "forward", noting)


STAND_IN = T5Encoder
