"""A UNet's graph in a pipeline."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

from publisher.errors import PublisherError
from publisher.families.slots import Role
from publisher.networks.graph_module import (
    GraphModule,
    Note,
    Runner,
    config_with_defaults,
    first,
    require_inputs,
    watch,
)
from publisher.networks.unet.fields import UnetFields, residual_shapes
from publisher.schedulers import Config


def step_tensors(sample: torch.Tensor, timestep: Any, named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors among the arguments of a step, under the names of the graph's inputs."""
    conditions = {name: named.get(name) for name in ("encoder_hidden_states", "timestep_cond")}
    conditions |= named.get("added_cond_kwargs") or {}
    given = {name: tensor for name, tensor in conditions.items() if tensor is not None}
    return {"sample": sample, "timestep": torch.as_tensor(timestep).reshape(-1).float(), **given}


def _graph_call(
    config: Any, sample: torch.Tensor, timestep: Any, named: Mapping[str, Any]
) -> tuple[Role, dict[str, torch.Tensor]]:
    """Which of the UNet's graphs a call needs, and that graph's inputs."""
    tensors, down = step_tensors(sample, timestep, named), named.get("down_block_additional_residuals")
    middle = named.get("mid_block_additional_residual")
    if down is None and middle is None:
        return "denoiser", tensors
    shapes = residual_shapes(UnetFields.model_construct(**config), sample.shape)
    if down is None or middle is None or len(down) + 1 != len(shapes):
        raise PublisherError(
            f"The UNet takes {len(shapes) - 1} residuals for its down blocks, and one for its middle."
        )
    residuals = {name: each.expand(shapes[name]) for name, each in zip(shapes, [*down, middle], strict=True)}
    return "controlled_denoiser", tensors | residuals


class Unet(GraphModule):
    def __init__(self, config: Config, graphs: Mapping[str, Runner]) -> None:
        super().__init__(config_with_defaults(UNet2DConditionModel, config), graphs)
        # SDXL's pipelines read this width to check their conditioning.
        width = self.config.projection_class_embeddings_input_dim
        self.add_embedding = SimpleNamespace(linear_1=SimpleNamespace(in_features=width))
        ports = (port for graph in graphs.values() for port in graph.inputs)
        lengths = (port.shape[1] for port in ports if port.name == "encoder_hidden_states")
        # None where the graph takes prompts of any length.
        self.prompt_length = next((length for length in lengths if isinstance(length, int)), None)

    def forward(
        self,
        sample: torch.Tensor,
        timestep: torch.Tensor | float,
        encoder_hidden_states: torch.Tensor,
        timestep_cond: torch.Tensor | None = None,
        added_cond_kwargs: dict[str, torch.Tensor] | None = None,
        down_block_additional_residuals: Sequence[torch.Tensor] | None = None,
        mid_block_additional_residual: torch.Tensor | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        named = {
            "encoder_hidden_states": encoder_hidden_states,
            "timestep_cond": timestep_cond,
            "added_cond_kwargs": added_cond_kwargs,
            "down_block_additional_residuals": down_block_additional_residuals,
            "mid_block_additional_residual": mid_block_additional_residual,
        }
        role, tensors = _graph_call(self.config, sample, timestep, named)
        if role == "controlled_denoiser" and role not in self.graphs:
            raise PublisherError(
                "The UNet graph has no input for down_block_additional_residuals. "
                "List a ControlNet under `controlnets` in the recipe, and pull all the variant's components."
            )
        require_inputs("UNet", self.graph(role), tensors, others)
        noise = first(self.run(role, **tensors))
        return UNet2DConditionOutput(sample=noise) if return_dict else (noise,)

    @classmethod
    def record(cls, module: Any, note: Note) -> None:
        def noting(result: Any, sample: torch.Tensor, timestep: Any, **named: Any) -> None:
            role, tensors = _graph_call(module.config, sample, timestep, named)
            note(role, **tensors, out_sample=result[0])

        watch(module, "forward", noting)


STAND_IN = Unet
