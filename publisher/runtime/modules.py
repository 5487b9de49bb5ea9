"""What diffusers' pipelines call in place of torch's networks.

To the pipeline each is an fp32 module on the CPU, whatever its graph's precision and device. Latents and
random numbers are then those of torch diffusers on the CPU, and so is the picture for a seed.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from publisher.errors import PublisherError
from publisher.runtime.graph_runner import GraphRunner
from publisher.runtime.masking import BIAS

# Low enough for softmax to give 0, and far from the end of fp16.
_MASKED = -10_000.0


def _with_defaults(model_class: Any, config: dict[str, Any]) -> Any:
    parameters = inspect.signature(model_class.__init__).parameters
    return FrozenDict(
        {name: parameter.default for name, parameter in parameters.items() if name != "self"} | config
    )


def _refuse(module: str, given: dict[str, Any]) -> None:
    """Ignoring an argument, such as a ControlNet's residuals, would give a wrong picture in silence."""
    if names := [name for name, value in given.items() if value is not None]:
        raise PublisherError(f"The {module} graph has no input for: {', '.join(names)}.")


def _run(component: GraphRunner, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
    arrays = component(
        {
            name: (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
            for name, tensor in inputs.items()
        }
    )
    outputs = {name: torch.from_numpy(array.astype(np.float32, copy=False)) for name, array in arrays.items()}
    if not all(tensor.isfinite().all() for tensor in outputs.values()):
        raise PublisherError(
            f"The {component.name} graph gave NaN or infinity, so the picture would be black. "
            "Check the files with `publisher verify`, and try a lower guidance or an fp32 variant."
        )
    return outputs


def _first(outputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return next(iter(outputs.values()))


class GraphModule(torch.nn.Module):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, config: Any, **graphs: GraphRunner) -> None:
        super().__init__()
        self.config = config
        self.graphs = graphs

    def graph(self, name: str) -> GraphRunner:
        if name not in self.graphs:
            raise PublisherError(
                f"This needs the {name} component, which the artifact or this copy of it lacks."
            )
        return self.graphs[name]


class TextEncoder(GraphModule):
    """`masked` is the same encoder with an input for an attention mask."""

    def __init__(self, config: dict[str, Any], graph: GraphRunner, masked: GraphRunner) -> None:
        super().__init__(SimpleNamespace(**config), encoder=graph, masked=masked)

    def _outputs(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        if attention_mask is None or attention_mask.all():
            return _run(self.graph("encoder"), input_ids=input_ids)
        biases = torch.where(attention_mask.bool(), 0.0, _MASKED)
        rows = [
            _run(self.graph("masked"), **{"input_ids": ids[None], BIAS: bias[None]})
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
        _refuse("text encoder", others)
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


class Unet(GraphModule):
    def __init__(self, config: dict[str, Any], graph: GraphRunner) -> None:
        super().__init__(_with_defaults(UNet2DConditionModel, config), unet=graph)
        # SDXL's pipelines read this width to check their conditioning.
        width = self.config.projection_class_embeddings_input_dim
        self.add_embedding = SimpleNamespace(linear_1=SimpleNamespace(in_features=width))
        lengths = (port.shape[1] for port in graph.inputs if port.name == "encoder_hidden_states")
        # None where the graph takes prompts of any length.
        self.prompt_length = next((length for length in lengths if isinstance(length, int)), None)

    def forward(
        self,
        sample: torch.Tensor,
        timestep: torch.Tensor | float,
        encoder_hidden_states: torch.Tensor,
        timestep_cond: torch.Tensor | None = None,
        added_cond_kwargs: dict[str, torch.Tensor] | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        graph = self.graph("unet")
        extras = {"timestep_cond": timestep_cond, **(added_cond_kwargs or {})}
        taken = {
            port.name: value for port in graph.inputs if (value := extras.pop(port.name, None)) is not None
        }
        _refuse("UNet", others | extras)
        timesteps = torch.as_tensor(timestep).reshape(-1)
        noise = _first(
            _run(
                graph, sample=sample, timestep=timesteps, encoder_hidden_states=encoder_hidden_states, **taken
            )
        )
        return UNet2DConditionOutput(sample=noise) if return_dict else (noise,)


class Vae(GraphModule):
    def __init__(self, config: dict[str, Any], **halves: GraphRunner) -> None:
        super().__init__(_with_defaults(AutoencoderKL, config), **halves)

    def encode(self, image: torch.Tensor, return_dict: bool = True) -> Any:
        outputs = _run(self.graph("vae_encoder"), sample=image)
        parameters = outputs.get("latent_parameters")
        if parameters is None:
            # Older exports give a sample alone, which is a distribution with no spread.
            parameters = torch.cat([_first(outputs), torch.full_like(_first(outputs), -torch.inf)], dim=1)
        distribution = DiagonalGaussianDistribution(parameters)
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def decode(self, latents: torch.Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        decoder = self.graph("vae_decoder")
        # The decoder needs the most memory of all, and gains nothing from a batch.
        rows = decoder.inputs[0].shape[0]
        parts = torch.split(latents, rows if isinstance(rows, int) else 1)
        image = torch.cat([_first(_run(decoder, latent_sample=part)) for part in parts])
        return DecoderOutput(sample=image) if return_dict else (image,)


class SafetyChecker(GraphModule):
    def __init__(self, graph: GraphRunner) -> None:
        super().__init__(None, checker=graph)

    def forward(self, clip_input: torch.Tensor, images: torch.Tensor) -> tuple[torch.Tensor, list[bool]]:
        outputs = _run(self.graph("checker"), clip_input=clip_input, images=images.permute(0, 2, 3, 1))
        flagged = outputs["has_nsfw_concepts"].bool()
        # The graph's own copy of the pictures may have been rounded to fp16.
        return images.masked_fill(flagged[:, None, None, None], 0), flagged.tolist()
