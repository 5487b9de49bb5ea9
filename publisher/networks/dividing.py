"""Divides a network's activations so that they fit fp16, without changing what the network computes.

A layer's result is divided by dividing its weights. A norm does not see a common factor, once its epsilon is
divided by that factor's square. Divisors are powers of two, so no digit is lost. Layers are named by glob
patterns.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch

from publisher.graph.tracing.tracer import Tracer

# The residual streams of FLUX pass the end of fp16 several times over.
STREAM_DIVISOR = 16


def _matching(root: Any, patterns: tuple[str, ...], named: str) -> Iterator[Any]:
    return (
        each
        for name, each in getattr(root, named)()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    )


def divide_parameters(tracer: Tracer, root: Any, divisor: int, *parameters: str) -> None:
    for parameter in _matching(root, parameters, "named_parameters"):
        tracer.weights[parameter] = tracer.weights[parameter].scale(1 / divisor)


def divide_results(tracer: Tracer, root: Any, divisor: int, *layers: str) -> None:
    divide_parameters(
        tracer, root, divisor, *(f"{layer}.{name}" for layer in layers for name in ("weight", "bias"))
    )


def expect_divided_inputs(root: Any, divisor: int, *norms: str) -> None:
    for norm in _matching(root, norms, "named_modules"):
        norm.eps /= divisor**2


def restore_in_fp32(root: Any, divisor: int, *layers: str) -> None:
    """Have the layers' results widened and multiplied. What they are added to is then in fp32 too."""
    for layer in _matching(root, layers, "named_modules"):
        layer.register_forward_hook(lambda layer, inputs, result: result.float() * divisor)


def divide_stream(tracer: Tracer, root: Any, writers: tuple[str, ...]) -> None:
    """In fp16, divide a transformer's residual stream, which `writers` add to and only layer norms read."""
    if tracer.spec.precision == "fp16":
        divide_results(tracer, root, STREAM_DIVISOR, *writers)
        norms = (name for name, layer in root.named_modules() if isinstance(layer, torch.nn.LayerNorm))
        expect_divided_inputs(root, STREAM_DIVISOR, *norms)
        note_divided_stream(tracer, STREAM_DIVISOR)


def note_divided_stream(tracer: Tracer, divisor: int) -> None:
    tracer.safeguards.add(
        f"The residual stream is divided by {divisor} to fit fp16. The norms undo this exactly, "
        "so the function and its source weights are the same."
    )


def note_wide_stream(tracer: Tracer, divisor: int) -> None:
    tracer.safeguards.add(
        f"The residual stream is in fp32. The layers that add to it compute 1/{divisor} of their results, "
        "to fit fp16, which is undone exactly."
    )
