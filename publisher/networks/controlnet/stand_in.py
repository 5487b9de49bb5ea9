"""A ControlNet's graph in a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import ControlNetModel
from diffusers.models.controlnets.controlnet import ControlNetOutput

from publisher.networks.graph_module import (
    GraphModule,
    Note,
    Runner,
    config_with_defaults,
    require_inputs,
    watch,
)
from publisher.networks.unet.fields import UnetFields, residual_names
from publisher.networks.unet.stand_in import step_tensors
from publisher.schedulers import Config


def _tensors(sample: torch.Tensor, timestep: Any, named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    scale = torch.tensor([float(named["conditioning_scale"])])
    steering = {"controlnet_cond": named["controlnet_cond"], "conditioning_scale": scale}
    return step_tensors(sample, timestep, named) | steering


class ControlNet(GraphModule, ControlNetModel):  # type: ignore[misc]
    """It inherits from diffusers' class only because the pipelines test for that."""

    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(config_with_defaults(ControlNetModel, config), graphs)
        # diffusers looks for a parameter to learn the type and the device of several ControlNets.
        self.marker = torch.nn.Parameter(torch.empty(0), requires_grad=False)

    def forward(
        self,
        sample: torch.Tensor,
        timestep: torch.Tensor | float,
        encoder_hidden_states: torch.Tensor,
        controlnet_cond: torch.Tensor,
        conditioning_scale: float = 1.0,
        added_cond_kwargs: dict[str, torch.Tensor] | None = None,
        guess_mode: bool = False,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        named = {
            "encoder_hidden_states": encoder_hidden_states,
            "added_cond_kwargs": added_cond_kwargs,
            "controlnet_cond": controlnet_cond,
            "conditioning_scale": conditioning_scale,
        }
        tensors = _tensors(sample, timestep, named)
        require_inputs("ControlNet", self.graph("control"), tensors, others)
        outputs = self.run("control", **tensors)
        residuals = [outputs[name] for name in residual_names(UnetFields.model_construct(**self.config))]
        if guess_mode and not self.config.global_pool_conditions:
            # The shallowest counts a tenth, and the deepest in full.
            weights = torch.logspace(-1, 0, len(residuals))
            residuals = [residual * weight for residual, weight in zip(residuals, weights, strict=True)]
        *down, middle = residuals
        return ControlNetOutput(down, middle) if return_dict else (down, middle)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        from publisher.networks.controlnet.calls import named_residuals

        def noting(result: Any, sample: torch.Tensor, timestep: Any, **named: Any) -> None:
            note("control", **_tensors(sample, timestep, named), **named_residuals(module, sample, result))

        watch(module, "forward", noting)


STAND_IN = ControlNet
