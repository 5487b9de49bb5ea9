"""The graph of Z-Image's transformer in a pipeline, which gives it lists and gets a list back."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from publisher.networks.graph_module import Note, watch
from publisher.networks.transformer_stand_in import Transformer
from publisher.networks.z_image_transformer.padding import padded_inputs


def _stacked(latents: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each of the pipeline's latents is a video of one frame."""
    return torch.stack(list(latents)).squeeze(2)


def _graph_inputs(
    latents: Sequence[torch.Tensor],
    timestep: torch.Tensor,
    captions: Sequence[torch.Tensor],
    length: int | None = None,
) -> dict[str, torch.Tensor]:
    height, width = latents[0].shape[-2:]
    padded = padded_inputs([each.float().numpy(force=True) for each in captions], height, width, length)
    tensors = {name: torch.from_numpy(array) for name, array in padded.items()}
    return {"hidden_states": _stacked(latents), "timestep": timestep, **tensors}


class ZImageTransformer(Transformer):
    @property
    def in_channels(self) -> int:
        return int(self.config.in_channels)

    @property
    def most_tokens_a_side(self) -> int:
        return int(min(self.config.axes_lens[1:]))

    def forward(  # type: ignore[override]
        self,
        x: Sequence[torch.Tensor],
        t: torch.Tensor,
        cap_feats: Sequence[torch.Tensor],
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        tensors = _graph_inputs(x, t, cap_feats, self.fixed_length("denoiser", "encoder_hidden_states"))
        result = list(self.denoise(tensors, others).unsqueeze(2))
        return Transformer2DModelOutput(sample=result) if return_dict else (result,)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        def noting(result: Any, *arguments: Any, **others: Any) -> None:
            note("denoiser", **_graph_inputs(*arguments), out_hidden_states=_stacked(result[0]))

        watch(module, "forward", noting)


STAND_IN = ZImageTransformer
