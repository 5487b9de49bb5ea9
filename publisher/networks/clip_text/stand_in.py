"""A CLIP text encoder's graph in a pipeline."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from publisher.errors import PublisherError
from publisher.networks.graph_module import (
    ATTENTION_BIAS,
    MASKED_ENCODER,
    GraphModule,
    Note,
    Runner,
    refuse_arguments,
    watch,
)
from publisher.schedulers import Config

# Low enough for softmax to give 0, and far from the end of fp16.
_MASKED = -10_000.0


class TextEncoder(GraphModule):
    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(SimpleNamespace(**config), graphs)

    def _outputs(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        if attention_mask is None or attention_mask.all():
            return self.run("text_encoder", input_ids=input_ids)
        biases = torch.where(attention_mask.bool(), 0.0, _MASKED)
        rows = [
            self.run(MASKED_ENCODER, **{"input_ids": ids[None], ATTENTION_BIAS: bias[None]})
            for ids, bias in zip(input_ids, biases, strict=True)
        ]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        output_hidden_states: bool = False,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        refuse_arguments("text encoder", others)
        outputs = self._outputs(input_ids, attention_mask)
        layers = sum(name.startswith("hidden_states.") for name in outputs)
        if output_hidden_states and not layers:
            raise PublisherError(
                "This text encoder gives its last layer only. Set `clip_skip` in the recipe."
            )
        states = {
            "last_hidden_state": outputs["last_hidden_state"],
            "hidden_states": tuple(outputs[f"hidden_states.{layer}"] for layer in range(layers)) or None,
        }
        if "text_embeds" in outputs:
            result = CLIPTextModelOutput(text_embeds=outputs["text_embeds"], **states)
        else:
            result = BaseModelOutputWithPooling(pooler_output=outputs.get("pooler_output"), **states)
        return result if return_dict else result.to_tuple()

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        from publisher.networks.clip_text.calls import named_outputs

        def noting(result: Any, input_ids: torch.Tensor, **others: Any) -> None:
            note("text_encoder", input_ids=input_ids, **named_outputs(result))

        watch(module, "forward", noting)


STAND_IN = TextEncoder
