"""Measures, in torch, each layer's activation ranges and what quantizing it would do to the output."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.models.embeddings import get_timestep_embedding
from numpy.typing import NDArray

from publisher import schedulers
from publisher.arrays import Arrays
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.checks.references import References
from publisher.checks.torch_runs import call, rereading_weights, streamed_module
from publisher.errors import BuildError
from publisher.networks.probes import Probe, noise
from publisher.quantization.layer_choice import Calibration, MeasuredLayer, grid_for
from publisher.runtime.scheduling import make_scheduler, step
from publisher.targets.providers import TARGETS
from publisher.targets.target import Target
from publisher.template import ActivationGrids
from publisher.weights.int8_grid import in_steps, int8_steps

DENOISING_STEPS = 5
# A model's own steps are taken up to the most. One that takes fewer than the fewest is also run with more.
FEWEST_STEPS, MOST_STEPS = 4, 8
GUIDANCE = 7.5
# Latents a side. Ranges barely grow beyond it, and the gate runs at the native size.
LARGEST_SIDE = 32

Run = Callable[[Arrays], torch.Tensor]


def _scheduler(checkpoint: Checkpoint) -> Any:
    """The model's own, if it takes a few steps. Otherwise one that covers all noise levels in a few."""
    config, steps = json.loads(checkpoint.files[SCHEDULER_FILE]), checkpoint.sampling.steps
    if steps is None or steps > MOST_STEPS:
        name = next(name for name in ("ddim", "euler") if schedulers.can_use(config, name))
        config, steps = schedulers.changed(config, name, spacing="trailing"), DENOISING_STEPS
    scheduler = make_scheduler(config)
    scheduler.set_timesteps(max(steps, FEWEST_STEPS))
    return scheduler


def _guidance_embedding(guidance: float, width: int) -> NDArray[np.float32]:
    """As diffusers' pipelines give the guidance scale to a UNet that takes it as an input."""
    embedding = get_timestep_embedding(torch.tensor([1000.0 * (guidance - 1)]), width, downscale_freq_shift=1)
    return np.asarray(embedding, np.float32)


def _denoise(run: Run, references: References, conditions: Arrays, probe: Probe) -> Iterator[Arrays]:
    """Sample with the model's own settings, and give one image's inputs from each step."""
    checkpoint, config = references.checkpoint, references.settings(references.spec.component)
    scheduler, generator = _scheduler(checkpoint), torch.Generator().manual_seed(0)
    guidance = GUIDANCE if checkpoint.sampling.guidance is None else checkpoint.sampling.guidance
    count, width = len(probe.prompts) - 1, config.time_cond_proj_dim
    is_guided = guidance > 1 and not width
    # Rows: each prompt, then the negative one for each image.
    rows = [*range(count), *[count] * count * is_guided]
    inputs = {name: array[rows] for name, array in conditions.items()}
    if width:
        inputs["timestep_cond"][:] = _guidance_embedding(guidance, width)
    channels = config.out_channels
    inputs["sample"] = noise(len(rows), config.in_channels, probe.height, probe.width)
    inputs["timestep"] = np.zeros(len(rows), np.float32)
    latents = torch.from_numpy(noise(count, channels, probe.height, probe.width)) * scheduler.init_noise_sigma
    for at, timestep in enumerate(scheduler.timesteps):
        inputs["sample"][:, :channels] = np.tile(
            scheduler.scale_model_input(latents, timestep), (1 + is_guided, 1, 1, 1)
        )
        inputs["timestep"][:] = float(timestep)
        yield {name: array[[at % count]] for name, array in inputs.items()}
        predicted = run(inputs)
        if is_guided:
            prompted, plain = predicted.chunk(2)
            predicted = plain + guidance * (prompted - plain)
        latents = step(scheduler, predicted, timestep, latents, generator)


def _rounded(x: torch.Tensor, grid: tuple[float, int]) -> torch.Tensor:
    return torch.fake_quantize_per_tensor_affine(x, *grid, 0, 255)


def _is_upsampler(name: str, target: Target) -> bool:
    """Whether the graph has this convolution as matrix products on a quarter of the pixels."""
    return target.enlarges_last and ".upsamplers." in name


def _quantized_output(
    layer: Any, name: str, x: torch.Tensor, grids: ActivationGrids, target: Target
) -> torch.Tensor:
    """onnxruntime's int8 products take their range at run time, and its convolutions round their result."""
    is_linear = isinstance(layer, torch.nn.Linear)
    is_product = is_linear or _is_upsampler(name, target) or layer.kernel_size == layer.stride == (1, 1)
    weight = layer.weight.movedim(1, -1)
    matrix = (weight.flatten(0, -2) if is_product else weight.flatten(1)).numpy()
    steps = int8_steps(matrix)
    rounded = torch.from_numpy(in_steps(matrix, steps)).mul_(torch.from_numpy(steps[:, None]))
    kernel = rounded.reshape(weight.shape).movedim(-1, 1)
    has_own_range = is_product and target.has_int8_operators
    x = _rounded(x, grid_for(float(x.min()), float(x.max())) if has_own_range else grids.input)
    if is_linear:
        return torch.nn.functional.linear(x, kernel, layer.bias)
    convolved = torch.nn.functional.conv2d(
        x, kernel, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
    )
    return _rounded(convolved, grids.output) if target.has_int8_operators and not is_product else convolved


def _effects(
    run: Run, layers: dict[Any, str], grids: dict[str, ActivationGrids], inputs: Arrays, target: Target
) -> dict[str, MeasuredLayer]:
    """Every layer's squared relative effect on the worst image's output, from one backward pass.

    For a random direction v, the square of v's product with a change of the output is on average that
    change's squared norm; and a layer's rounding noise times its gradient is that product.
    """
    found: dict[str, MeasuredLayer] = {}

    def watch(layer: Any, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        name, channels = layers[layer], -1 if isinstance(layer, torch.nn.Linear) else 1
        with torch.no_grad():
            # It is kept until the backward pass, and noise needs few digits.
            difference = (
                _quantized_output(layer, name, arguments[0], grids[name], target).sub_(output).bfloat16()
            )
        work = output[0].numel() * layer.weight[0].numel() // (4 if _is_upsampler(name, target) else 1)

        def weigh(gradient: torch.Tensor) -> None:
            # Channels round independently, so squaring them one by one gives a steadier mean.
            products = (gradient * difference).movedim(channels, 1).unsqueeze(-1).flatten(2).sum(2)
            effect = float(products.square().sum(1).max())
            found[name] = MeasuredLayer(grids=grids[name], effect=effect, work=work)

        output.requires_grad_().register_hook(weigh)  # type: ignore[no-untyped-call]

    with ExitStack() as hooks, torch.enable_grad(), rereading_weights():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch, prepend=True))
        output = run(inputs)
        norms = torch.linalg.vector_norm(output.detach(), dim=tuple(range(1, output.ndim)), keepdim=True)
        output.backward(torch.from_numpy(noise(*output.shape, 1)[..., 0]) / norms)  # type: ignore[no-untyped-call]
    return found


def _run(module: Any, references: References, inputs: Arrays) -> torch.Tensor:
    component = references.spec.component
    outputs = call(references.network(component), references.spec.role, module, inputs)
    return outputs[references.check_inputs(component).measured or next(iter(outputs))]


def _sample_inputs(run: Run, references: References, prompts: tuple[str, ...]) -> Arrays:
    """Run the network as it is used, and give a few of the inputs that it had as one batch."""
    component, side = references.spec.component, min(LARGEST_SIDE, references.native_side)
    prompts = (*prompts, references.checkpoint.sampling.negative_prompt or "")
    probe = Probe(len(prompts), side, side, references.geometry.prompt_length, prompts=prompts)
    if conditioning := references.check_inputs(component).conditioning:
        steps = list(_denoise(run, references, conditioning(references, component, probe), probe))
        chosen = (steps[0], steps[len(steps) // 2], steps[-1])
        return {name: np.concatenate([each[name] for each in chosen]) for name in chosen[0]}
    inputs = references.inputs(component, probe)
    run(inputs)
    return {name: array[:1] for name, array in inputs.items()}


def calibrate(graphs: Sequence[References], prompts: tuple[str, ...]) -> Calibration:
    """Measure one network, as each of its graphs that share their weights calls it."""
    component, target = graphs[0].spec.component, TARGETS[graphs[0].spec.target]
    module = streamed_module(graphs[0].network(component))
    layers = {
        layer: name
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
    }
    ranges: dict[str, Any] = {}

    def note_range(layer: Any, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        ends = [[-float(x.min()), float(x.max())] for x in (arguments[0], output)]
        ranges[layers[layer]] = np.maximum(ranges.get(layers[layer], 0), ends)

    runs = [partial(_run, module, references) for references in graphs]
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note_range))
        samples = [_sample_inputs(run, each, prompts) for run, each in zip(runs, graphs, strict=True)]
    if not all(math.isfinite(ends.max()) for ends in ranges.values()):
        raise BuildError(f"{component} gives values that are not finite in torch; its weights are damaged.")

    grids = {
        name: ActivationGrids(
            input=grid_for(-ends[0, 0], ends[0, 1], calibrated=True),
            output=grid_for(-ends[1, 0], ends[1, 1], calibrated=True),
        )
        for name, ends in ranges.items()
    }
    measured = [_effects(run, layers, grids, each, target) for run, each in zip(runs, samples, strict=True)]
    return Calibration(
        layers={
            name: layer.model_copy(update={"effect": max(each[name].effect for each in measured)})
            for name, layer in measured[0].items()
        }
    )
