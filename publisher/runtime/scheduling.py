"""Makes diffusers' scheduler from its config, and tries it out before any graph is loaded."""

import copy
import inspect
from typing import Any

import diffusers
import torch

from publisher import schedulers
from publisher.schedulers import SchedulerError

# A schedule that shifts with the picture's size is tried for this many tokens, which are 512x512 pixels.
_TRIAL_TOKENS = 1024


def make_scheduler(config: dict[str, Any]) -> Any:
    class_name = str(config.get("_class_name"))
    scheduler_class = getattr(diffusers, class_name, None) if class_name.endswith("Scheduler") else None
    if scheduler_class is None:
        raise SchedulerError(
            f"diffusers has no scheduler {class_name}. Choose one of: {', '.join(schedulers.SCHEDULERS)}."
        )
    try:
        return scheduler_class.from_config(config)
    except Exception as error:  # A config's values reach torch and numpy unchecked.
        raise SchedulerError(
            f"diffusers cannot make a {class_name} from scheduler_config.json: {error}"
        ) from error


def config_of(scheduler: Any) -> dict[str, Any]:
    return dict(scheduler.config) | {"_class_name": type(scheduler).__name__}


def continuing(first: Any, own: Any) -> Any:
    """A refiner's scheduler. It takes the steps of the `first` model's, whose latents it is handed."""
    alphas = [getattr(scheduler, "alphas_cumprod", None) for scheduler in (first, own)]
    if alphas[0] is None or alphas[1] is None or not torch.equal(alphas[0], alphas[1]):
        raise SchedulerError(
            "The refiner has another noise schedule than the model, so it cannot finish the model's steps. "
            "Draw without it, and give the picture to the refiner with --image."
        )
    return type(first).from_config(first.config, prediction_type=own.config.prediction_type)


def step(
    scheduler: Any, predicted: torch.Tensor, timestep: Any, latents: torch.Tensor, generator: Any
) -> Any:
    """The next latents. Only the schedulers that add noise take a generator."""
    seeded = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    return scheduler.step(predicted, timestep, latents, **seeded).prev_sample


def start_at_first_step(scheduler: Any) -> None:
    """Left to find its place by the timestep, a scheduler whose first two are equal runs past its last.

    Of diffusers' pipelines, only that for text-to-image with SD1 and SD2 does not see to this.
    """
    if getattr(scheduler, "begin_index", 0) is None:
        scheduler.set_begin_index(0)


def set_steps(scheduler: Any, steps: int) -> None:
    config = config_of(scheduler)
    if config["_class_name"] != schedulers.FLOW_CLASS:
        scheduler.set_timesteps(steps)
        return
    least, most = config["base_image_seq_len"], config["max_image_seq_len"]
    share = (_TRIAL_TOKENS - least) / (most - least)
    scheduler.set_timesteps(steps, mu=(1 - share) * config["base_shift"] + share * config["max_shift"])


def starts_twice(scheduler: Any, steps: int) -> bool:
    trial = copy.deepcopy(scheduler)
    trial_run(trial, steps)
    set_steps(trial, steps)
    return len(trial.timesteps) > 1 and bool(trial.timesteps[0] == trial.timesteps[1])


def trial_run(scheduler: Any, steps: int) -> Any:
    """The result of all the steps on a few numbers. Raises SchedulerError if there is none.

    Some schedulers fail only for some numbers of steps, and then at the last one.
    """
    trial, generator = copy.deepcopy(scheduler), torch.Generator().manual_seed(0)
    try:
        set_steps(trial, steps)
        start_at_first_step(trial)
        # Flow matching scales neither the noise nor the denoiser's input.
        scaled = getattr(trial, "scale_model_input", lambda latents, timestep: latents)
        latents = torch.randn(1, 4, 2, 2, generator=generator) * getattr(trial, "init_noise_sigma", 1)
        for timestep in trial.timesteps:
            latents = step(trial, scaled(latents, timestep) / 2, timestep, latents, generator)
        problem = None if latents.isfinite().all() else "it gives NaN or infinity"
    except Exception as error:  # As above.
        problem = str(error)
    if problem:
        raise SchedulerError(
            f"The scheduler {schedulers.name_of(config_of(scheduler))} cannot take {steps} steps on this "
            "model: "
            f"{problem.rstrip('.')}. Choose another scheduler, other sigmas or another number of steps."
        )
    if schedulers.is_flow(config_of(scheduler)):
        # Along a straight line the result hardly depends on where the steps fall, so that is part of it.
        return torch.cat([latents.flatten(), trial.sigmas])[None]
    return latents
