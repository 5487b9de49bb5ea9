"""What the stand-ins of all denoising transformers have in common."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import diffusers
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from publisher.networks.graph_module import (
    GraphModule,
    Note,
    Runner,
    config_with_defaults,
    first,
    require_inputs,
    watch,
)
from publisher.schedulers import Config


class Transformer(GraphModule):
    """Its graph's inputs have the names of the arguments that the pipelines give the library's class."""

    # The inputs that have no axis for the batch, and serve all its rows.
    unbatched: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(config_with_defaults(getattr(diffusers, config["_class_name"]), config), graphs)

    @property
    def most_tokens_a_side(self) -> int | None:
        """Where a table of positions limits the size of a picture."""
        return None

    def cache_context(self, name: str, **state: Any) -> AbstractContextManager[None]:
        """The pipelines name each pass, for caches between steps that a graph does not have."""
        return nullcontext()

    @classmethod
    def _tensors(cls, named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: each.float()[None] if name in cls.unbatched else each.float()
            for name, each in named.items()
            if isinstance(each, torch.Tensor)
        }

    def denoise(self, tensors: Mapping[str, torch.Tensor], others: Mapping[str, Any]) -> torch.Tensor:
        """The graph's result. `others` are the arguments that are no tensors, and must be empty."""
        unused = {name: each or None for name, each in others.items() if name not in tensors}
        require_inputs("transformer", self.graph("denoiser"), tensors, unused)
        return first(self.run("denoiser", **tensors))

    def forward(self, hidden_states: torch.Tensor, return_dict: bool = True, **named: Any) -> Any:
        result = self.denoise(self._tensors({"hidden_states": hidden_states, **named}), named)
        return Transformer2DModelOutput(sample=result) if return_dict else (result,)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        def noting(result: Any, hidden_states: torch.Tensor, **named: Any) -> None:
            tensors = cls._tensors({"hidden_states": hidden_states, **named})
            note("denoiser", **tensors, out_hidden_states=result[0])

        watch(module, "forward", noting)
