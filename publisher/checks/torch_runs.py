"""Runs the unmodified torch modules, holding one layer's weights at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from publisher.architectures import skeleton, stored_parameters
from publisher.checkpoint import Network, StoredTensor
from publisher.checks.probes import Arrays

# Pixels, over the batch, up to which double precision takes no more than seconds.
_MOST_PIXELS_IN_FP64 = 2**16
# An encoder whose activations pass this has attention that magnifies rounding.
# SDXL's reach 400,000, SD1.5's 1,000.
_MAGNIFYING_PEAK = 10_000


def _read(tensor: StoredTensor, dtype: str) -> torch.Tensor:
    """Each step of a picture reads every weight again, so this avoids copies, and numpy's slow fp16."""
    array = (tensor.map or tensor.read)()
    array = array if array.dtype in (np.float16, np.float32) else array.astype(dtype)
    return torch.from_numpy(array).to(getattr(torch, dtype))


def _assign(layer: Any, *hook_arguments: object, tensors: Mapping[str, StoredTensor], dtype: str) -> None:
    for name, tensor in tensors.items():
        parameter: Any = torch.nn.Parameter(_read(tensor, dtype), requires_grad=False)
        parameter.reread = partial(_read, tensor, dtype)
        setattr(layer, name, parameter)


def rereading_weights() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this, a backward pass reads a streamed module's weights again in place of keeping them."""

    def pack(tensor: Any) -> Callable[[], torch.Tensor]:
        reread = getattr(tensor, "reread", None) or getattr(tensor._base, "reread", None)
        if reread is None:
            return tensor.detach().detach  # type: ignore[no-any-return]
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: reread().as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())


def _release(layer: Any, *hook_arguments: object) -> None:
    """Parameters that take no memory, and still tell a pipeline that the module is on the CPU."""
    for name, value in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, torch.nn.Parameter(torch.zeros(()).expand(value.shape), requires_grad=False))


def streamed_module(network: Network, dtype: str = "float32") -> Any:
    """The module in `dtype`. Each layer reads its weights when it is called and drops them afterwards."""
    module = skeleton(network.class_name, network.config)
    names = {parameter: name for name, parameter in stored_parameters(module).items()}
    for layer in module.modules():
        own = {name: network.tensors[names[value]] for name, value in layer.named_parameters(recurse=False)}
        if next(layer.children(), None) is not None:
            _assign(layer, tensors=own, dtype=dtype)
        elif own:
            _release(layer)
            layer.register_forward_pre_hook(partial(_assign, tensors=own, dtype=dtype))
            layer.register_forward_hook(_release)
    return module


def _text_encoder(module: Any, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    outputs = dict(module(input_ids.long(), output_hidden_states=True))
    return outputs | {f"hidden_states.{at}": state for at, state in enumerate(outputs.pop("hidden_states"))}


def _unet(module: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    added = {name: inputs.pop(name) for name in ("text_embeds", "time_ids") if name in inputs}
    return {"out_sample": module(**inputs, added_cond_kwargs=added).sample}


def _vae_encoder(module: Any, sample: torch.Tensor) -> dict[str, torch.Tensor]:
    distribution = module.encode(sample).latent_dist
    return {"latent_sample": distribution.mean, "latent_parameters": distribution.parameters}


def _vae_decoder(module: Any, latent_sample: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"sample": module.decode(latent_sample).sample}


def _safety_checker(module: Any, clip_input: torch.Tensor, images: torch.Tensor) -> dict[str, torch.Tensor]:
    from diffusers.pipelines.stable_diffusion.safety_checker import cosine_distance

    seen: list[torch.Tensor] = []
    with module.visual_projection.register_forward_hook(lambda layer, inputs, output: seen.append(output)):
        shown, flags = module.forward_onnx(clip_input, images.clone())
    (embeds,) = seen
    return {
        "out_images": shown,
        "has_nsfw_concepts": flags,
        "image_embeds": embeds,
        "special_margins": cosine_distance(embeds, module.special_care_embeds)
        - module.special_care_embeds_weights,
        "concept_margins": cosine_distance(embeds, module.concept_embeds) - module.concept_embeds_weights,
    }


_RUNS: dict[str, Callable[..., dict[str, torch.Tensor]]] = {
    "text_encoder": _text_encoder,
    "text_encoder_2": _text_encoder,
    "unet": _unet,
    "vae_encoder": _vae_encoder,
    "vae_decoder": _vae_decoder,
    "safety_checker": _safety_checker,
}


def call(component: str, module: Any, inputs: Arrays) -> dict[str, torch.Tensor]:
    """With the inputs and outputs named as in the graph."""
    return _RUNS[component](module, **{name: torch.from_numpy(array) for name, array in inputs.items()})


def run_in_torch(component: str, network: Network, inputs: Arrays) -> Arrays:
    module, peaks = streamed_module(network), [0.0]
    if component == "vae_encoder":
        module.encoder.mid_block.register_forward_hook(
            lambda layer, given, output: peaks.append(float(output.abs().max()))
        )
    with torch.no_grad():
        outputs = call(component, module, inputs)
        if max(peaks) > _MAGNIFYING_PEAK and inputs["sample"][:, 0].size <= _MOST_PIXELS_IN_FP64:
            # On small pictures, torch's own fp32 is then up to 7e-5 from the truth.
            outputs = call(
                component,
                streamed_module(network, "float64"),
                {"sample": inputs["sample"].astype(np.float64)},
            )
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        for name, tensor in outputs.items()
    }
