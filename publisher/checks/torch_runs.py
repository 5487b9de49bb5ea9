"""Runs the unmodified torch modules, holding one layer's weights at a time."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from publisher.architectures import skeleton, stored_parameters
from publisher.checkpoint import Network, StoredTensor
from publisher.checks.probes import Arrays
from publisher.errors import SourceError
from publisher.families import ComponentName

# Pixels, over the batch, up to which double precision takes no more than seconds.
_MOST_PIXELS_IN_FP64 = 2**16


def _read(tensor: StoredTensor, dtype: str) -> torch.Tensor:
    return torch.from_numpy(tensor.read().astype(dtype, copy=False))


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
    layer.to_empty(device="meta", recurse=False)


def streamed_module(network: Network, dtype: str = "float32") -> Any:
    """The module in `dtype`. Each layer reads its weights when it is called and drops them afterwards."""
    module = skeleton(network.class_name, network.config)
    names = {parameter: name for name, parameter in stored_parameters(module).items()}
    for layer in module.modules():
        own = {name: network.tensors[names[value]] for name, value in layer.named_parameters(recurse=False)}
        if next(layer.children(), None) is not None:
            _assign(layer, tensors=own, dtype=dtype)
        elif own:
            layer.register_forward_pre_hook(partial(_assign, tensors=own, dtype=dtype))
            layer.register_forward_hook(_release)
    return module


def token_ids(
    files: Mapping[str, bytes], folder: str, prompts: list[str], length: int
) -> np.ndarray[Any, Any]:
    """Through the tokenizer that the artifact will carry, which proves that it loads."""
    from transformers import CLIPTokenizer

    with tempfile.TemporaryDirectory() as copy:
        for path, data in files.items():
            if path.startswith(f"{folder}/"):
                Path(copy, Path(path).name).write_bytes(data)
        try:
            tokenizer = CLIPTokenizer.from_pretrained(copy)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise SourceError(f"The source's {folder} cannot be loaded: {error}") from error
    ids = tokenizer(prompts, padding="max_length", max_length=length, truncation=True).input_ids
    return np.array(ids, np.int32)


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


_RUNS: dict[ComponentName, Callable[..., dict[str, torch.Tensor]]] = {
    "text_encoder": _text_encoder,
    "text_encoder_2": _text_encoder,
    "unet": _unet,
    "vae_encoder": _vae_encoder,
    "vae_decoder": _vae_decoder,
    "safety_checker": _safety_checker,
}


def call(component: ComponentName, module: Any, inputs: Arrays) -> dict[str, torch.Tensor]:
    """With the inputs and outputs named as in the graph."""
    return _RUNS[component](module, **{name: torch.from_numpy(array) for name, array in inputs.items()})


def run_in_torch(component: ComponentName, network: Network, inputs: Arrays) -> Arrays:
    dtype = "float32"
    if component == "vae_encoder" and inputs["sample"][:, 0].size <= _MOST_PIXELS_IN_FP64:
        # SDXL's encoder magnifies rounding: on small pictures torch's own fp32 is up to 7e-5 from the truth.
        dtype, inputs = "float64", {"sample": inputs["sample"].astype(np.float64)}
    module = streamed_module(network, dtype)
    with torch.no_grad():
        outputs = call(component, module, inputs)
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        for name, tensor in outputs.items()
    }
