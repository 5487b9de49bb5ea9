"""Chains of random operations give torch's results, at sizes that the trace never saw."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.tracing import Function, error_of, traced

# Each step takes the random generator and the image's channels. It gives a module and the new channels.
STEPS = []
SHAPE = ("batch", 8, "height", "width")
SIZES = [{"batch": 4, "height": 9, "width": 14}, {"batch": 5, "height": 16, "width": 7}]


def step(function):
    STEPS.append(function)
    return function


def plain(function):
    return Function(lambda self, x: function(x))


@step
def convolution(pick, channels):
    kernel, dilation, width = pick.choice([1, 3, (1, 3), 2]), pick.choice([1, 1, 2]), pick.choice([8, 16])
    layer = nn.Conv2d(
        channels,
        width,
        kernel,
        stride=pick.choice([1, 1, 2, (1, 2)]),
        padding=pick.choice([0, 1]) if kernel == 1 else pick.choice([dilation, (2, 3)]),
        dilation=dilation,
        groups=pick.choice([1, 1, 2, 8]),
        bias=pick.random() < 0.7,
        padding_mode=pick.choice(["zeros", "zeros", "replicate"]),
    )
    return layer, width


@step
def residual_block(pick, channels):
    members = {
        "conv": nn.Conv2d(channels, channels, 3, padding=1),
        "norm": nn.GroupNorm(pick.choice([1, 2, 4]), channels, affine=pick.random() < 0.7),
    }
    after = pick.choice([F.silu, lambda x: x, lambda x: F.silu(F.silu(x)), lambda x: x + F.silu(x)])
    return Function(lambda self, x: after(self.norm(self.conv(x) + x)), **members), channels


@step
def activation(pick, channels):
    functions = [
        *(F.silu, F.mish, F.gelu, F.relu, torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.neg),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: (1 - x).clamp(-0.5, 1.5) / 3,
        lambda x: x.clamp_min(-0.3).clip(max=2).exp(),
        lambda x: (x.pow(2) + 1).sqrt() - (x * x + 2).rsqrt(),
        lambda x: torch.where(x > 0, x, x / 5) + x.masked_fill(x < 0, 0),
        lambda x: x.softmax(1) * 4,
        lambda x: F.normalize(x, dim=1),
        lambda x: F.relu(x.clone().mul_(2).add_(0.1), inplace=True),
        lambda x: x - x.mean((2, 3), keepdim=True) + x.sum(1).unsqueeze(1) / 10,
        lambda x: x * x.shape[2] / x.shape[3],
        lambda x: F.rms_norm(x.transpose(1, 3), [channels], eps=1e-3).transpose(1, 3),
    ]
    return plain(pick.choice(functions)), channels


@step
def rearrangement(pick, channels):
    functions = [
        lambda x: x.transpose(2, 3),
        lambda x: x.flip(1),
        lambda x: x.reshape(x.shape[0], 4, -1).softmax(1).view(x.shape),
        lambda x: x.flatten(2).permute(2, 0, 1).tanh().permute(1, 2, 0).unflatten(2, x.shape[2:]),
        lambda x: torch.cat(x.chunk(3, 1)[::-1], 1),
        lambda x: torch.cat([x[:, 5:], x[:, :5]], dim=-3),
        lambda x: torch.stack(x.split(channels // 2, 1), 2).flatten(1, 2),
        lambda x: torch.cat(x.split([1, channels - 1], 1)[::-1], 1),
        lambda x: torch.cat([x[:, :3], x[:, 3:]], 1) + torch.cat([x[:, :3], x[:, 3:5], x[:, 2:-3]], 1),
        lambda x: torch.cat([x[:, :1], x[:, 1:2]], 1).sum(1, keepdim=True) + x,
        lambda x: torch.einsum("bchw->bcwh", x),
        lambda x: x.index_select(3, torch.arange(x.shape[2]).clamp(max=x.shape[3] - 1)),
        lambda x: torch.cat([x, x * 2], 2),
        lambda x: F.pad(x, (1, 2, 0, 1), value=0.5)[..., 1:-1],
        lambda x: F.pad(F.pad(x, (1, 1, 1, 1)), (1, 0, 0, 1), mode="reflect"),
        lambda x: x + x[:, -1, None] + x[:, :, :1].expand_as(x),
        lambda x: x + torch.arange(x.shape[3]) / 9 + torch.linspace(0, 1, channels)[:, None, None].exp(),
    ]
    return plain(pick.choice(functions)), channels


@step
def upsampling(pick, channels):
    enlarge = pick.choice(
        [
            lambda x: F.interpolate(x, scale_factor=2.0),
            lambda x: F.interpolate(x, scale_factor=(1.0, 3.0)),
            lambda x: F.interpolate(x, size=(x.shape[2] * 2 - 1, x.shape[3] * 2)),
        ]
    )
    layer = nn.Conv2d(channels, 8, 3, padding=1, bias=pick.random() < 0.5)
    return Function(lambda self, x: self.layer(enlarge(x)), layer=layer), 8


@step
def transformer_block(pick, channels):
    heads, scale, bias = pick.choice([1, 2]), pick.choice([None, 0.2]), pick.random() < 0.5
    masking = pick.choice(["none", "none", "causal", "bool", "float"])

    gating = pick.choice([F.gelu, F.gelu, F.silu])

    def forward(self, image):
        x = self.norm(image.flatten(2)).transpose(1, 2)
        query, key, value = (
            layer(x).unflatten(-1, (heads, -1)).transpose(1, 2) for layer in self.projections
        )
        first = (torch.arange(x.shape[1]) < 3)[None]
        mask = {"bool": first, "float": first * 2.0}.get(masking)
        attended = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=masking == "causal", scale=scale
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        signal, gate = self.gated(self.layer_norm(x)).chunk(2, dim=-1)
        x = x + self.last(signal * gating(gate))
        return image + x.transpose(1, 2).reshape(image.shape)

    members = {
        "norm": nn.GroupNorm(2, channels),
        "projections": nn.ModuleList(nn.Linear(channels, 16, bias=bias) for _ in range(3)),
        "out": nn.Linear(16, channels),
        "layer_norm": nn.LayerNorm(channels, elementwise_affine=pick.random() < 0.7),
        "gated": nn.Linear(channels, 24),
        "last": nn.Linear(12, channels),
    }
    return Function(forward, **members), channels


@step
def products(pick, channels):
    def forward(self, x):
        pixels = x.flatten(2)
        mixing = (torch.bmm(pixels, pixels.transpose(1, 2)) / 100).tanh() @ self.matrix
        return (mixing @ pixels).view(x.shape) * self.gain[:, None, None]

    members = {
        "matrix": nn.Parameter(torch.randn(channels, channels) / 4),
        "gain": nn.Parameter(torch.rand(channels)),
    }
    return Function(forward, **members), channels


def random_module(seed):
    pick, channels, layers = random.Random(seed), SHAPE[1], []
    torch.manual_seed(seed)
    # The first takes each kind of step in turn, so that none is left to chance.
    for make in [STEPS[seed % len(STEPS)], *pick.choices(STEPS, k=3)]:
        layer, channels = make(pick, channels)
        layers.append(layer)
    module = nn.Sequential(*layers)
    for name, parameter in module.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn(parameter.shape) / 4
    return module


def reordering(tracer, module):
    tracer.upsampling_groups = 2


@pytest.mark.parametrize("seed", range(70))
def test_any_size_and_any_layout(seed):
    module = random_module(seed)
    for target, opset in (("cpu", 17), ("cuda", 18), ("directml", 16), ("generic", 14 + seed % 8)):
        template = traced(module, SHAPE, target=target, opset=opset, prepare=reordering)
        for sizes in SIZES:
            assert error_of(template, module, SHAPE, sizes) < 1e-4, (target, sizes)


@pytest.mark.parametrize("seed", range(70, 91))
def test_fixed_sizes(seed):
    module, shape = random_module(seed), (1, 8, 6, 5)
    for target in ("cpu", "directml"):
        assert error_of(traced(module, shape, target=target, prepare=reordering), module, shape, {}) < 1e-4


@pytest.mark.parametrize("seed", range(91, 112))
def test_fp16(seed):
    module = random_module(seed)
    for target in ("cuda", "generic"):
        template = traced(module, SHAPE, target=target, precision="fp16")
        assert error_of(template, module, SHAPE, SIZES[0]) < 2e-2, target
