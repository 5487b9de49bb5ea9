"""A pipeline's scheduler config: read, repaired where the meaning is plain, and otherwise refused."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field

from publisher import schedulers
from publisher.errors import SourceError
from publisher.families.family import Pipelines, Task
from publisher.networks.config_fields import ConfigFields, Flag, Number, Positive, WrongField, require_valid
from publisher.recipe import vocabulary
from publisher.recipe.spec import PREDICTION_TYPES
from publisher.schedulers import Config
from publisher.sources.formats.config_files import read_config
from publisher.sources.formats.pipeline_fields import SchedulerFields
from publisher.sources.locations.places import Place

_WORDS = {
    "prediction_type": (PREDICTION_TYPES, vocabulary.PREDICTION_SPELLINGS),
    "beta_schedule": (schedulers.BETA_SCHEDULES, {}),
    "timestep_spacing": (schedulers.SPACINGS, {}),
}
# Solvers that one class alone has. Saving a pipeline after a change of scheduler leaves them in its config.
_FOREIGN_SOLVERS = {
    value for kind in schedulers.CLASSES.values() for values in kind.solvers.values() for value in values
}
# diffusers still runs these with `final_sigmas_type: sigma_min`.
_RETIRED_SOLVERS = ("dpmsolver", "sde-dpmsolver")


class FlowFields(ConfigFields):
    """The fields that only a scheduler for flow matching has."""

    # The pipelines divide its timesteps by this number, whatever the config says.
    num_train_timesteps: Literal[1000] = 1000
    shift: Annotated[Positive, Field(le=1000)] = 1
    use_dynamic_shifting: Flag = None
    base_shift: Annotated[Number, Field(ge=-20, le=20)] = 0.5
    max_shift: Annotated[Number, Field(ge=-20, le=20)] = 1.15
    base_image_seq_len: Annotated[int, Field(ge=1)] = 256
    max_image_seq_len: Annotated[int, Field(ge=1)] = 4096
    shift_terminal: Annotated[Number, Field(ge=0, lt=1)] | None = None
    time_shift_type: Literal["exponential", "linear"] = "exponential"
    invert_sigmas: Literal[False, None] = None
    stochastic_sampling: Flag = None

    def faults(self) -> Iterator[WrongField]:
        if self.base_image_seq_len >= self.max_image_seq_len:
            yield "base_image_seq_len", f"it is not below max_image_seq_len, {self.max_image_seq_len}"


def read_scheduler(file: Place, indexed_class: str | None) -> tuple[Config, list[str]]:
    """The config, and a sentence for each repair. diffusers goes by the class in model_index.json."""
    stored = read_config(file)
    stored["_class_name"] = indexed_class or stored.get("_class_name")
    if not isinstance(stored["_class_name"], str):
        raise SourceError(f"{file} has a wrong _class_name: it must name a scheduler class.")
    config = stored | {"_class_name": stored["_class_name"].removeprefix("Flax").replace("Parallel", "")}
    for field, (choices, spellings) in _WORDS.items():
        with suppress(ValueError, KeyError):
            config[field] = vocabulary.choose(config[field], choices, spellings)
    if config.get("prediction_type", "") is None:
        config["prediction_type"] = "epsilon"
    for field in ("steps_offset", "num_train_timesteps"):
        if isinstance(number := config.get(field), float) and number.is_integer():
            config[field] = int(number)
    require_valid(SchedulerFields, config, str(file))
    if schedulers.is_flow(config):
        require_valid(FlowFields, config, str(file))
        if config.get("stochastic_sampling"):
            # The pipelines give it no generator, so no seed would make a picture twice.
            config["stochastic_sampling"] = False
    if config["_class_name"] == "DPMSolverSDEScheduler":
        # It needs a further package, and draws its noise from no seed that a caller gives.
        defaults = schedulers.CLASSES["KDPM2DiscreteScheduler"].betas or {}
        config = {**defaults, **config, "_class_name": "DPMSolverSinglestepScheduler"}
        config = schedulers.changed(config, "dpm++-sde")
    config |= _own_solvers(config, file)
    repairs = [
        f"The scheduler's {field.lstrip('_')} is {config[field]}, where the source has {value}."
        for field, value in stored.items()
        if repr(config[field]) != repr(value)
    ]
    return config, repairs


def _own_solvers(config: Config, file: Place) -> Config:
    """The class's default solver in place of another class's."""
    kind, solvers = schedulers.CLASSES.get(config["_class_name"]), {}
    for field, valid in kind.solvers.items() if kind else ():
        value = config.get(field, valid[0])
        if value in valid or (value in _RETIRED_SOLVERS and config.get("final_sigmas_type") == "sigma_min"):
            continue
        if value not in (*_FOREIGN_SOLVERS, *_RETIRED_SOLVERS):
            raise SourceError(
                f"{file} has a wrong {field}: it must be {' or '.join(valid)}, not {value!r:.60}."
            )
        solvers[field] = valid[0]
    return solvers


def with_pipeline_repairs(config: Config, pipelines: Pipelines, task: Task) -> Config:
    """What diffusers' pipelines for SD1 and SD2 change in an old scheduler as they load it."""
    if task not in pipelines.repairs_scheduler or schedulers.is_edm(config):
        return config
    repairs: Config = {"steps_offset": 1}
    if task == "inpainting":
        repairs |= {"skip_prk_steps": True} if config["_class_name"] == "PNDMScheduler" else {}
    elif config.get("clip_sample", config["_class_name"] in ("DDIMScheduler", "DDPMScheduler")):
        repairs["clip_sample"] = False
    return config | repairs
