"""The nodes of each basic layer. Every function stands in for the `forward` of the class that names it."""

from typing import Any

import numpy as np

from publisher.graph.emitter import FP32, Dim, Size
from publisher.graph.traced import CHANNELS_FIRST, CHANNELS_LAST, Traced, concatenate
from publisher.graph.tracer import Layer, Tracer
from publisher.template import Weight


def project(tracer: Tracer, x: Traced, matrix: Weight, bias: Weight | None) -> Traced:
    """x times the transpose of `matrix`, plus `bias`, along the last axis."""
    dtype = tracer.dtype
    shape = (*x.shape[:-1], matrix.shape[0])
    value = tracer.op(
        "MatMul", x.cast(dtype).laid_out(), tracer.weight(matrix.transpose(1, 0), dtype), shape=shape
    )
    if bias:
        value = tracer.elementwise("Add", value, tracer.weight(bias, dtype))
    return tracer.wrap(value, shape)


def linear(tracer: Tracer, module: Any, x: Traced) -> Traced:
    return project(tracer, x, tracer.weights[module.weight], tracer.weights.get(module.bias))


def _convolved(size: Size, kernel: int, stride: int, padding: int) -> Size:
    if isinstance(size, int):
        return (size + 2 * padding - kernel) // stride + 1
    if stride == 1 and kernel == 2 * padding + 1:
        return size
    return Dim(f"({size}{2 * padding - kernel + stride:+})/{stride}")


def is_pointwise(convolution: Any) -> bool:
    return bool(convolution.kernel_size == convolution.stride == (1, 1))


def convolution(tracer: Tracer, module: Any, image: Traced) -> Traced:
    kernel, bias, dtype = tracer.weights[module.weight], tracer.weights.get(module.bias), tracer.dtype
    order, operator = tracer.image_order, "Conv"
    # An int8 product takes its range at run time and leaves its result unrounded; a convolution does neither.
    if is_pointwise(module) and (order == CHANNELS_LAST or tracer.spec.precision == "int8"):
        pixels = project(tracer, image.permute(*CHANNELS_LAST), kernel.reshape(*kernel.shape[:2]), bias)
        return pixels.permute(0, 3, 1, 2)
    if order == CHANNELS_LAST:
        kernel, operator = kernel.transpose(*CHANNELS_LAST), "ms.NhwcConv"
    value = tracer.op(
        operator,
        image.cast(dtype).laid_out(order),
        tracer.weight(kernel, dtype),
        *([tracer.weight(bias, dtype)] if bias else []),
        kernel_shape=list(module.kernel_size),
        strides=list(module.stride),
        pads=[*module.padding] * 2,
    )
    sides = map(_convolved, image.shape[2:], module.kernel_size, module.stride, module.padding)
    return tracer.wrap(value, (image.shape[0], module.out_channels, *sides), order)


def group_norm(tracer: Tracer, module: Any, image: Traced) -> Traced:
    order = CHANNELS_LAST if "GroupNorm" in tracer.fused else CHANNELS_FIRST
    # A rescaled VAE's epsilon is far below what fp16 can hold.
    widens = (
        tracer.spec.residual_divisor > 1
        and "GroupNorm" in tracer.fused
        and not tracer.target.fp32_inside_norms
    )
    value = tracer.op(
        "ms.GroupNorm",
        image.cast(FP32 if widens else tracer.promoted(image)).laid_out(order),
        tracer.parameter(module.weight, FP32),
        tracer.parameter(module.bias, FP32),
        groups=module.num_groups,
        epsilon=float(module.eps),
        activation=0,
        channels_last=int(order == CHANNELS_LAST),
    )
    return tracer.wrap(value, image.shape, order)


def layer_norm(tracer: Tracer, module: Any, x: Traced) -> Traced:
    dtype = tracer.promoted(x)
    affine = (tracer.parameter(parameter, dtype) for parameter in (module.weight, module.bias))
    value = tracer.op(
        "LayerNormalization", x.cast(dtype).laid_out(), *affine, axis=-1, epsilon=float(module.eps)
    )
    return tracer.wrap(value, x.shape)


def gated_gelu(tracer: Tracer, module: Any, x: Traced) -> Traced:
    matrix, bias = tracer.weights[module.proj.weight], tracer.weights[module.proj.bias]
    width = matrix.shape[0]
    half = width // 2
    with tracer.inside(module.proj):
        if "BiasSplitGelu" in tracer.fused and tracer.target.takes_width("BiasSplitGelu", width):
            both = project(tracer, x, matrix, None)
            value = tracer.op("ms.BiasSplitGelu", both.value, tracer.weight(bias, both.dtype))
            return tracer.wrap(value, (*x.shape[:-1], half))
        # Two products in place of one spare the copy that splitting its result would take.
        signal, gate = (
            project(tracer, x, matrix.rows(at, at + half), bias.rows(at, at + half)) for at in (0, half)
        )
    return signal * gate.unary("ms.Gelu")


def sinusoids(tracer: Tracer, module: Any, steps: Traced) -> Traced:
    """Always in fp32: near 1000, fp16 has a step of a half, which is half a radian at the top frequency."""
    half = module.num_channels // 2
    # Python's doubles round to the same fp32 on every CPU; a vectorized fp32 exp does not.
    frequencies = [module.scale * 10000 ** (-at / (half - module.downscale_freq_shift)) for at in range(half)]
    column = steps.cast(FP32).reshape(*steps.shape, 1)
    angles = tracer.wrap(
        tracer.op("Mul", column.value, tracer.constant(np.array(frequencies, np.float32))),
        (*steps.shape, half),
    )
    waves = [angles.unary("Sin"), angles.unary("Cos")]
    return concatenate(waves[::-1] if module.flip_sin_to_cos else waves, dim=-1)


LAYERS: dict[str, Layer] = {
    "Linear": linear,
    "Conv2d": convolution,
    "GroupNorm": group_norm,
    "LayerNorm": layer_norm,
    "GEGLU": gated_gelu,
    "QuickGELUActivation": lambda tracer, module, x: x.unary("ms.QuickGelu", alpha=1.702),
    "Timesteps": sinusoids,
}
