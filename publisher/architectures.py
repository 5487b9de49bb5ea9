"""The diffusers and transformers modules, made from their configs without weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from publisher.errors import SourceError


class _SkipInitialization(TorchFunctionMode):
    """Random initialization of weightless tensors does nothing, and takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"] if "tensor" in kwargs else args[0]
        return func(*args, **kwargs)


@contextmanager
def _config_errors(class_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries meet a wrong value with whatever error comes first.
        cause = " ".join(str(error).split())[:300]
        raise SourceError(f"The config.json does not describe a {class_name}: {cause}") from error


def skeleton(class_name: str, config: dict[str, Any]) -> Any:
    """The module, in evaluation mode, with its parameters on the meta device."""
    if class_name in ("UNet2DConditionModel", "AutoencoderKL"):
        import diffusers

        construct = getattr(diffusers, class_name).from_config
    elif class_name in ("CLIPTextModel", "CLIPTextModelWithProjection"):
        import transformers

        def construct(config: dict[str, Any]) -> Any:
            return getattr(transformers, class_name)(transformers.CLIPTextConfig.from_dict(config))

    elif class_name == "StableDiffusionSafetyChecker":
        import transformers
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

        def construct(config: dict[str, Any]) -> Any:
            return StableDiffusionSafetyChecker(transformers.CLIPConfig.from_dict(config))

    else:
        raise SourceError(f"{class_name} is not a network of Stable Diffusion 1, 2 or XL.")

    with _config_errors(class_name), torch.device("meta"), _SkipInitialization():
        module = construct(copy.deepcopy(config)).eval().requires_grad_(False)
    for child in module.modules():
        # The one buffer that no checkpoint needs to supply.
        if hasattr(child, "position_ids"):
            child.position_ids = torch.arange(child.position_ids.shape[-1])[None]
    return module


def stored_parameters(module: Any) -> dict[str, torch.nn.Parameter]:
    """Each parameter under the name that files give it, which nests CLIP one level deeper."""

    def stored_name(name: str) -> str:
        if type(module).__name__ == "CLIPTextModel":
            return f"text_model.{name}"
        return f"vision_model.{name}" if name.startswith("vision_model.") else name

    return {stored_name(name): parameter for name, parameter in module.named_parameters()}


def full_config(module: Any) -> dict[str, Any]:
    return module.config.to_dict() if hasattr(module.config, "to_dict") else dict(module.config)
