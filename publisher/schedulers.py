"""diffusers' schedulers as data, and the one way to change a model's scheduler.

A scheduler's config holds two things. The noise schedule is how the model was trained, and every scheduler
must keep it. The rest says how to step through that schedule, and is a matter of taste.

A UNet learns to remove noise that was added by a schedule of betas or by EDM's. A transformer learns by flow
matching: it follows a straight line from noise to picture. No scheduler serves both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from publisher.errors import PublisherError

Config = dict[str, Any]
Spacing = Literal["leading", "trailing", "linspace"]

SPACINGS: tuple[str, ...] = get_args(Spacing)
SIGMA_FLAGS = {name: f"use_{name}_sigmas" for name in ("karras", "exponential", "beta")}
SIGMAS = ("normal", *SIGMA_FLAGS)
BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")
# Of diffusers' schedulers for flow matching, only this one works in the pipelines of every such family.
FLOW_CLASS = "FlowMatchEulerDiscreteScheduler"

_DDPM_BETAS = {"beta_start": 0.0001, "beta_end": 0.02, "beta_schedule": "linear"}
_LINEAR_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "linear"}
_SD_BETAS = _LINEAR_BETAS | {"beta_schedule": "scaled_linear"}
_NOISE_SCHEDULE = (
    *(*_SD_BETAS, "trained_betas", "num_train_timesteps", "prediction_type", "rescale_betas_zero_snr"),
    *("sigma_min", "sigma_max", "sigma_data", "rho"),
)
# What else a change of scheduler keeps, where the new one has a use for it.
_TIMESTEPS = ("steps_offset", "timestep_spacing", "set_alpha_to_one", "sigma_schedule")


class SchedulerError(PublisherError):
    """A scheduler cannot sample a model as it was trained."""


@dataclass(frozen=True)
class SchedulerClass:
    """What one of diffusers' classes can do.

    `betas` is its default noise schedule, and None for EDM and flow matching. A class without `spacing`
    always starts at the noisiest timestep. `solvers` gives the valid values of some fields, the default
    first.
    """

    betas: Mapping[str, Any] | None
    spacing: bool = True
    sigmas: bool = False
    zero_snr: bool = False
    predicts_sample: bool = True
    solvers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


_DPM = {"algorithm_type": ("dpmsolver++", "sde-dpmsolver++"), "solver_type": ("midpoint", "heun")}
_DEIS = {"algorithm_type": ("deis",), "solver_type": ("logrho",)}
_SA = {"algorithm_type": ("data_prediction", "noise_prediction")}
CLASSES = {
    "DDIMScheduler": SchedulerClass(_DDPM_BETAS, zero_snr=True),
    "DDPMScheduler": SchedulerClass(_DDPM_BETAS, zero_snr=True),
    "DEISMultistepScheduler": SchedulerClass(_DDPM_BETAS, sigmas=True, solvers=_DEIS),
    "DPMSolverMultistepScheduler": SchedulerClass(_DDPM_BETAS, sigmas=True, zero_snr=True, solvers=_DPM),
    "DPMSolverSinglestepScheduler": SchedulerClass(_DDPM_BETAS, spacing=False, sigmas=True, solvers=_DPM),
    "EDMDPMSolverMultistepScheduler": SchedulerClass(
        None, spacing=False, predicts_sample=False, solvers=_DPM
    ),
    "EDMEulerScheduler": SchedulerClass(None, spacing=False, predicts_sample=False),
    "EulerAncestralDiscreteScheduler": SchedulerClass(_DDPM_BETAS, zero_snr=True, predicts_sample=False),
    "EulerDiscreteScheduler": SchedulerClass(_DDPM_BETAS, sigmas=True, zero_snr=True),
    FLOW_CLASS: SchedulerClass(None, spacing=False, sigmas=True),
    "HeunDiscreteScheduler": SchedulerClass(_LINEAR_BETAS, sigmas=True),
    "KDPM2AncestralDiscreteScheduler": SchedulerClass(_LINEAR_BETAS, sigmas=True, predicts_sample=False),
    "KDPM2DiscreteScheduler": SchedulerClass(_LINEAR_BETAS, sigmas=True, predicts_sample=False),
    "LCMScheduler": SchedulerClass(_SD_BETAS, spacing=False, zero_snr=True),
    "LMSDiscreteScheduler": SchedulerClass(_DDPM_BETAS, sigmas=True),
    "PNDMScheduler": SchedulerClass(_DDPM_BETAS, predicts_sample=False),
    "SASolverScheduler": SchedulerClass(_DDPM_BETAS, sigmas=True, solvers=_SA),
    "TCDScheduler": SchedulerClass(_SD_BETAS, spacing=False, zero_snr=True),
    "UniPCMultistepScheduler": SchedulerClass(
        _DDPM_BETAS, sigmas=True, zero_snr=True, solvers={"solver_type": ("bh2", "bh1")}
    ),
}
# These sample the models that were distilled to a few steps.
CONSISTENCY_CLASSES = ("LCMScheduler", "TCDScheduler")


@dataclass(frozen=True)
class Scheduler:
    """What a short name stands for.

    `edm_class` takes the place of `class_name` on an EDM noise schedule, and `flow_class` in flow matching.
    """

    class_name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    edm_class: str | None = None
    flow_class: str | None = None


def _dpm(algorithm: str, order: int) -> Config:
    return {"algorithm_type": algorithm, "solver_order": order}


_MULTISTEP, _EDM_MULTISTEP = "DPMSolverMultistepScheduler", "EDMDPMSolverMultistepScheduler"
# The first name of a class is the one that the class's own name stands for.
SCHEDULERS = {
    "ddim": Scheduler("DDIMScheduler"),
    "ddpm": Scheduler("DDPMScheduler"),
    "deis": Scheduler("DEISMultistepScheduler"),
    "dpm++": Scheduler(_MULTISTEP, _dpm("dpmsolver++", 2), _EDM_MULTISTEP),
    "dpm++-2m-sde": Scheduler(_MULTISTEP, _dpm("sde-dpmsolver++", 2), _EDM_MULTISTEP),
    "dpm++-3m-sde": Scheduler(_MULTISTEP, _dpm("sde-dpmsolver++", 3)),
    "dpm++-single": Scheduler("DPMSolverSinglestepScheduler", _dpm("dpmsolver++", 2)),
    "dpm++-sde": Scheduler("DPMSolverSinglestepScheduler", _dpm("sde-dpmsolver++", 2)),
    "dpm2": Scheduler("KDPM2DiscreteScheduler"),
    "dpm2-a": Scheduler("KDPM2AncestralDiscreteScheduler"),
    "euler": Scheduler("EulerDiscreteScheduler", edm_class="EDMEulerScheduler", flow_class=FLOW_CLASS),
    "euler-a": Scheduler("EulerAncestralDiscreteScheduler"),
    "heun": Scheduler("HeunDiscreteScheduler"),
    "lcm": Scheduler("LCMScheduler"),
    "lms": Scheduler("LMSDiscreteScheduler"),
    "pndm": Scheduler("PNDMScheduler"),
    "sa-solver": Scheduler("SASolverScheduler"),
    "tcd": Scheduler("TCDScheduler"),
    "unipc": Scheduler("UniPCMultistepScheduler"),
}


def split_name(name: str) -> tuple[str, str | None]:
    """`dpm++-karras` is the scheduler `dpm++` with the sigmas `karras`."""
    start, _, end = name.rpartition("-")
    return (start, end) if end in SIGMA_FLAGS else (name, None)


def is_edm(config: Mapping[str, Any]) -> bool:
    return str(config.get("_class_name")).startswith("EDM")


def is_flow(config: Mapping[str, Any]) -> bool:
    return str(config.get("_class_name")).startswith("FlowMatch")


def sigmas_of(config: Mapping[str, Any]) -> str:
    """How the noise levels of the steps are spread."""
    if is_edm(config):
        return str(config.get("sigma_schedule", "karras"))
    kind = CLASSES.get(config["_class_name"])
    return next(
        (name for name, flag in SIGMA_FLAGS.items() if kind and kind.sigmas and config.get(flag)), "normal"
    )


def name_of(config: Mapping[str, Any]) -> str:
    """The short name of a config's scheduler, with its sigmas; the class's name where it has none."""
    matches = [
        name
        for name, scheduler in SCHEDULERS.items()
        if config["_class_name"] in (scheduler.class_name, scheduler.edm_class, scheduler.flow_class)
        and all(
            config.get(key, _dpm("dpmsolver++", 2)[key]) == value for key, value in scheduler.options.items()
        )
    ]
    if not matches:
        return str(config["_class_name"])
    return f"{matches[0]}-{sigmas_of(config)}".removesuffix("-normal")


def _obstacle(config: Mapping[str, Any], scheduler: Scheduler) -> str | None:
    """What of the config's noise schedule the scheduler cannot keep."""
    kind = CLASSES[scheduler.class_name]
    if is_flow(config):
        return None if scheduler.flow_class else "flow matching"
    if is_edm(config):
        return None if scheduler.edm_class else "an EDM noise schedule"
    if config.get("rescale_betas_zero_snr") and not kind.zero_snr:
        return "zero terminal SNR"
    if config.get("prediction_type") == "sample" and not kind.predicts_sample:
        return "the prediction type `sample`"
    if scheduler.class_name == config["_class_name"]:
        return None
    if config.get("timestep_type") == "continuous":
        return "continuous timesteps"
    schedule = config.get("beta_schedule", "linear")
    return None if schedule in BETA_SCHEDULES or config.get("trained_betas") else f"the schedule {schedule}"


def can_use(config: Mapping[str, Any], name: str) -> bool:
    """Whether the named scheduler can keep the config's noise schedule."""
    return _obstacle(config, SCHEDULERS[split_name(name)[0]]) is None


def _with_scheduler(config: Config, name: str) -> Config:
    scheduler = SCHEDULERS[name]
    if obstacle := _obstacle(config, scheduler):
        usable = ", ".join(other for other in SCHEDULERS if can_use(config, other))
        raise SchedulerError(
            f"The model was trained with {obstacle}, which the scheduler {name} lacks. Choose from: {usable}."
        )
    if is_flow(config):
        # All the classes for flow matching give the noise schedule by the same fields.
        return config | {"_class_name": scheduler.flow_class}
    class_name = scheduler.edm_class if is_edm(config) else scheduler.class_name
    if class_name == config["_class_name"]:
        return config | dict(scheduler.options)
    # Each class has defaults of its own, so those of the old one are spelled out.
    old = CLASSES.get(config["_class_name"])
    kept = dict((old and old.betas) or {}) | {
        key: config[key] for key in _NOISE_SCHEDULE + _TIMESTEPS if key in config
    }
    if not is_edm(config):
        kept = {key: value for key, value in kept.items() if not key.startswith(("sigma_", "rho"))}
        if CLASSES[scheduler.class_name].sigmas and sigmas_of(config) in SIGMA_FLAGS:
            kept[SIGMA_FLAGS[sigmas_of(config)]] = True
    # Unless told otherwise, DDIM and DDPM clip latents as if they were pixels, and PNDM adds slow steps.
    return {
        "_class_name": class_name,
        "clip_sample": False,
        "skip_prk_steps": True,
        **kept,
        **scheduler.options,
    }


def _with_sigmas(config: Config, sigmas: str) -> Config:
    if sigmas == sigmas_of(config):
        return config
    if is_edm(config):
        if sigmas not in ("karras", "exponential"):
            raise SchedulerError(f"An EDM noise schedule takes karras or exponential sigmas, not {sigmas}.")
        return config | {"sigma_schedule": sigmas}
    if not CLASSES[config["_class_name"]].sigmas:
        usable = ", ".join(name for name, each in SCHEDULERS.items() if CLASSES[each.class_name].sigmas)
        raise SchedulerError(f"The scheduler {name_of(config)} has no {sigmas} sigmas. These have: {usable}.")
    return config | {flag: name == sigmas for name, flag in SIGMA_FLAGS.items()}


def _with_spacing(config: Config, spacing: str) -> Config:
    if spacing != "trailing" and not CLASSES[config["_class_name"]].spacing:
        raise SchedulerError(
            f"The scheduler {name_of(config)} always starts at the noisiest timestep, and has no {spacing} "
            "spacing. Leave the spacing out."
        )
    return config if is_flow(config) else config | {"timestep_spacing": spacing}


def changed(
    config: Config, name: str | None = None, *, spacing: str | None = None, sigmas: str | None = None
) -> Config:
    """The config with another scheduler, spacing or sigmas, and the same noise schedule.

    `name` is a key of `SCHEDULERS`, which may end in its sigmas. Raises SchedulerError.
    """
    if name:
        short, named_sigmas = split_name(name)
        if sigmas and named_sigmas and sigmas != named_sigmas:
            raise SchedulerError(
                f"The scheduler {name} has {named_sigmas} sigmas, not {sigmas}. Leave one out."
            )
        config, sigmas = _with_scheduler(config, short), sigmas or named_sigmas
    if (sigmas or spacing) and config["_class_name"] not in CLASSES:
        raise SchedulerError(
            f"The steps of {config['_class_name']} cannot be changed. Name another scheduler."
        )
    if sigmas:
        config = _with_sigmas(config, sigmas)
    return _with_spacing(config, spacing) if spacing else config
