"""Measures, in torch, each layer's activation ranges and what quantizing it would do to the output."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import diffusers
import numpy as np
import torch

from publisher.builder.int8 import Calibration, Layer, grid_for
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.checks.probes import Arrays, Probe, noise
from publisher.checks.references import References
from publisher.checks.torch_runs import call, rereading_weights, streamed_module
from publisher.errors import BuildError
from publisher.families import NETWORK_OF
from publisher.graph.layers import is_pointwise
from publisher.template import ActivationGrids, GraphSpec
from publisher.weights.int8 import in_steps, int8_steps

DENOISING_STEPS = 5
GUIDANCE = 7.5
# Latents a side. Ranges barely grow beyond it, and the gate runs at the native size.
LARGEST_SIDE = 32

Run = Callable[[Arrays], torch.Tensor]


def _denoise(run: Run, checkpoint: Checkpoint, references: References, probe: Probe) -> Iterator[Arrays]:
    """Guided sampling with the source's noise schedule. Gives one image's inputs from each step."""
    scheduler = diffusers.DDIMScheduler.from_config(
        json.loads(checkpoint.files[SCHEDULER_FILE]), timestep_spacing="trailing", clip_sample=False
    )
    scheduler.set_timesteps(DENOISING_STEPS)
    count = len(probe.prompts) - 1
    # Rows: each prompt, then the empty one for each image.
    rows = [*range(count), *[count] * count]
    inputs = {name: array[rows] for name, array in references.conditioning(probe).items()}
    config = checkpoint.networks["unet"].config
    channels = config.get("out_channels", 4)
    inputs["sample"] = noise(len(rows), config.get("in_channels", 4), probe.height, probe.width)
    inputs["timestep"] = np.zeros(len(rows), np.float32)
    latents = torch.from_numpy(noise(count, channels, probe.height, probe.width))
    for at, timestep in enumerate(scheduler.timesteps):
        inputs["sample"][:, :channels] = np.tile(latents, (2, 1, 1, 1))
        inputs["timestep"][:] = int(timestep)
        yield {name: array[[at % count]] for name, array in inputs.items()}
        prompted, plain = run(inputs).chunk(2)
        latents = scheduler.step(plain + GUIDANCE * (prompted - plain), timestep, latents).prev_sample


def _rounded(x: torch.Tensor, grid: tuple[float, int]) -> torch.Tensor:
    return torch.fake_quantize_per_tensor_affine(x, *grid, 0, 255)


def _quantized_output(layer: Any, x: torch.Tensor, grids: ActivationGrids | None) -> torch.Tensor:
    """With no grids the layer runs as matrix products, which take their range at run time."""
    weight = layer.weight.movedim(1, -1)
    matrix = weight.flatten(1) if grids else weight.flatten(0, -2)
    steps = int8_steps(matrix.numpy())
    rounded = torch.from_numpy(in_steps(matrix.numpy(), steps) * steps[:, None])
    kernel = rounded.reshape(weight.shape).movedim(-1, 1)
    x = _rounded(x, grids.input if grids else grid_for(float(x.min()), float(x.max())))
    if isinstance(layer, torch.nn.Linear):
        return torch.nn.functional.linear(x, kernel, layer.bias)
    convolved = torch.nn.functional.conv2d(x, kernel, layer.bias, layer.stride, layer.padding)
    return _rounded(convolved, grids.output) if grids else convolved


def _effects(
    run: Run, layers: dict[Any, str], grids: dict[str, ActivationGrids], inputs: Arrays
) -> dict[str, Layer]:
    """Every layer's squared relative effect on the output, from one backward pass.

    For a random direction v, the square of v's product with a change of the output is on average that
    change's squared norm; and a layer's rounding noise times its gradient is that product.
    """
    found: dict[str, Layer] = {}

    def watch(layer: Any, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        name, linear = layers[layer], isinstance(layer, torch.nn.Linear)
        # The graph has an upsampler's convolution as matrix products on a quarter of the pixels.
        upsampler = ".upsamplers." in name
        with torch.no_grad():
            fixed = None if linear or upsampler or is_pointwise(layer) else grids[name]
            difference = _quantized_output(layer, arguments[0], fixed) - output
        work = output.numel() * layer.weight[0].numel() // (4 if upsampler else 1)

        def weigh(gradient: torch.Tensor) -> None:
            # Channels round independently, so squaring them one by one gives a steadier mean.
            products = (gradient * difference).movedim(-1 if linear else 1, 0).flatten(1).sum(1)
            found[name] = Layer(grids=grids[name], effect=float(products.square().sum()), work=work)

        output.requires_grad_().register_hook(weigh)  # type: ignore[no-untyped-call]

    with ExitStack() as hooks, torch.enable_grad(), rereading_weights():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch, prepend=True))
        output = run(inputs)
        output.backward(torch.from_numpy(noise(*output.shape, 1)[..., 0]) / output.detach().norm())  # type: ignore[no-untyped-call]
    return found


def calibrate(
    checkpoint: Checkpoint, spec: GraphSpec, references: References, prompts: tuple[str, ...]
) -> Calibration:
    module = streamed_module(checkpoint.networks[NETWORK_OF[spec.component]])
    layers = {
        layer: name
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
    }
    ranges: dict[str, Any] = {}

    def run(inputs: Arrays) -> torch.Tensor:
        outputs = call(spec.component, module, inputs)
        return outputs.get("image_embeds", next(iter(outputs.values())))

    def note_range(layer: Any, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        ends = [[-float(x.min()), float(x.max())] for x in (arguments[0], output)]
        ranges[layers[layer]] = np.maximum(ranges.get(layers[layer], 0), ends)

    side = min(LARGEST_SIDE, references.native_side)
    probe = Probe(len(prompts) + 1, side, side, spec.prompt_length, prompts=(*prompts, ""))
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note_range))
        if spec.component == "unet":
            steps = list(_denoise(run, checkpoint, references, probe))
            samples = [steps[0], steps[len(steps) // 2], steps[-1]]
        else:
            inputs = references.inputs(spec.component, probe)
            run(inputs)
            samples = [{name: array[:1] for name, array in inputs.items()}]
    if not all(math.isfinite(ends.max()) for ends in ranges.values()):
        raise BuildError(
            f"{spec.component} gives values that are not finite in torch; its weights are damaged."
        )

    grids = {
        name: ActivationGrids(
            input=grid_for(-ends[0, 0], ends[0, 1], calibrated=True),
            output=grid_for(-ends[1, 0], ends[1, 1], calibrated=True),
        )
        for name, ends in ranges.items()
    }
    measured = [_effects(run, layers, grids, sample) for sample in samples]
    return Calibration(
        layers={
            name: layer.model_copy(update={"effect": max(each[name].effect for each in measured)})
            for name, layer in measured[0].items()
        }
    )
