"""Has the layers that a library spells out call torch's one operation, which becomes a fused operator."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from publisher.graph.tracing.tracer import Tracer

_RMS_NORMS = ("RMSNorm", "Qwen3RMSNorm", "T5LayerNorm")


def _rms_norm(layer: Any, x: torch.Tensor) -> torch.Tensor:
    epsilon = layer.eps if hasattr(layer, "eps") else layer.variance_epsilon
    return F.rms_norm(x, x.shape[-1:], layer.weight, epsilon)


def use_fused_layers(tracer: Tracer, module: Any) -> None:
    """For a transformer whose residual stream grows large, as all but CLIP's do."""
    for layer in module.modules():
        if type(layer).__name__ in _RMS_NORMS:
            layer.forward = partial(_rms_norm, layer)
        elif type(layer).__name__ == "NewGELUActivation":
            layer.forward = partial(F.gelu, approximate="tanh")
    tracer.has_large_activations = tracer.spec.precision == "fp16"
    # The first has summed squares in 16 bits, and the second has no kernel for bf16.
    tracer.fused = {*tracer.fused} - {"SkipLayerNormalization", "BiasAdd"}
