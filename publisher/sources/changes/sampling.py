"""Decides a model's scheduler and sampling settings. The recipe comes first, then what the source says."""

from dataclasses import replace
from typing import Any

from publisher import schedulers
from publisher.errors import SourceError
from publisher.recipe.spec import PREDICTION_TYPES, Recipe, Sampling, Source, few_step_sampling
from publisher.schedulers import Config
from publisher.sources.formats import presets
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.description import Claim, Description
from publisher.sources.formats.presets import Preset

# diffusers' LatentConsistencyModelPipeline has defaults of its own.
_LCM_PIPELINE = Sampling(steps=4, guidance=8.5)
_NEED_NO_CHANGE = {"prediction_type": "epsilon", "rescale_betas_zero_snr": False}


def prediction_type(source: Source, stated: Claim[str] | None) -> str | None:
    """What the UNet predicts, or None where nothing says."""
    asked = source.prediction_type
    if stated is None or (asked and not stated.firm):
        return asked
    if asked and asked != stated.value:
        raise SourceError(
            f"The recipe says `prediction_type: {asked}`, but the source is {stated.value}: "
            f"{stated.evidence}. Correct or remove the field."
        )
    if stated.value not in PREDICTION_TYPES:
        raise SourceError(
            f"The source's prediction type is {stated.value}: {stated.evidence}. Under `source`, set "
            f"`prediction_type` to the one that is right: {', '.join(PREDICTION_TYPES)}."
        )
    return stated.value


def _zero_snr(source: Source, stated: Claim[bool] | None) -> bool | None:
    if stated and stated.firm and source.zero_terminal_snr is False:
        raise SourceError(
            f"The recipe says `zero_terminal_snr: false`, but the source has it: {stated.evidence}. "
            "Remove the field."
        )
    return stated.value if stated and source.zero_terminal_snr is None else source.zero_terminal_snr


def _noise_schedule(source: Source, blueprint: Blueprint, said: Description) -> Config:
    """The blueprint's scheduler, with the noise schedule that the UNet was trained on."""
    config, notes = blueprint.scheduler, blueprint.notes
    if said.edm:
        start = config if schedulers.is_edm(config) else {"_class_name": "EDMEulerScheduler"}
        config = start | said.edm.value
        notes.append(f"It has an EDM noise schedule: {said.edm.evidence}.")
    if said.betas:
        config = config | said.betas.value
        notes.append(
            "Its betas run from {beta_start} to {beta_end}: ".format(**config) + f"{said.betas.evidence}."
        )
    before = config
    wanted = {
        "prediction_type": prediction_type(source, said.prediction),
        "rescale_betas_zero_snr": _zero_snr(source, said.zero_snr),
    }
    changes = {
        key: value
        for key, value in wanted.items()
        if value not in (None, config.get(key) or _NEED_NO_CHANGE[key])
    }
    config = config | changes
    if said.prediction and source.prediction_type not in (None, said.prediction.value):
        notes.append(
            f"The recipe overrules the prediction type {said.prediction.value}: {said.prediction.evidence}."
        )
    elif said.prediction and "prediction_type" in changes:
        notes.append(f"Its prediction type is {said.prediction.value}: {said.prediction.evidence}.")
    why = (
        said.zero_snr.evidence
        if said.zero_snr
        else "the recipe says so"
        if source.zero_terminal_snr
        else "its config says so"
    )
    is_epsilon = config.get("prediction_type", "epsilon") == "epsilon"
    if changes and config.get("rescale_betas_zero_snr") and (is_epsilon or schedulers.is_edm(config)):
        raise SourceError(
            f"The source has zero terminal SNR ({why}), which needs v-prediction and no EDM schedule. Under "
            "`source`, set `prediction_type: v_prediction` or `zero_terminal_snr: false`, whichever is true."
        )
    if changes.get("rescale_betas_zero_snr"):
        config["timestep_spacing"] = "trailing"
        notes.append(f"It was trained with zero terminal SNR: {why}.")
    own = schedulers.name_of(before)
    if changes and own not in schedulers.CLASSES and not schedulers.can_use(config, own):
        config = schedulers.changed(config, "ddim")
    return config


def with_guidance_projection(said: Description, width: int | None) -> Description:
    """Only latent consistency models have one. `width` is its size, if the UNet does."""
    return (
        replace(said, preset=Claim(presets.GUIDED_LCM, "its UNet has a guidance projection"))
        if width
        else said
    )


def suits(config: Config, preset: Preset) -> bool:
    """Whether a source's own scheduler is already one for the preset's kind of model."""
    if preset.scheduler in ("lcm", "tcd"):
        return config["_class_name"] in schedulers.CONSISTENCY_CLASSES
    if preset.is_edm:
        return schedulers.is_edm(config)
    return config.get("timestep_spacing") == "trailing" and schedulers.sigmas_of(config) == "normal"


def _native_size(blueprint: Blueprint) -> tuple[int, int]:
    latents, scale = (
        blueprint.settings(blueprint.denoiser).sample_size or 64,
        blueprint.geometry().pixels_per_latent,
    )
    height, width = (latents, latents) if isinstance(latents, int) else latents
    return width * scale, height * scale


def _own_sampling(blueprint: Blueprint, said: Description) -> Sampling:
    """The settings that the source implies."""
    claim = said.preset
    sampling = claim.value.sampling if claim else Sampling()
    if blueprint.index["_class_name"].startswith("LatentConsistency"):
        sampling = _LCM_PIPELINE.over(sampling)
    size = said.size.value if said.size else None
    if claim and claim.value is presets.TURBO:
        size = min(presets.TURBO_SIZE, _native_size(blueprint))
    return sampling if size in (None, _native_size(blueprint)) else Sampling(size=size).over(sampling)


def decide(recipe: Recipe, blueprint: Blueprint, said: Description) -> Sampling:
    """Set the blueprint's scheduler, and give the settings to sample with."""
    try:
        if blueprint.pipelines.matches_flow:
            return _decide_flow(recipe, blueprint)
        return _decide(recipe, blueprint, said)
    except schedulers.SchedulerError as error:
        raise SourceError(str(error)) from None


def _wrong_class(blueprint: Blueprint, problem: str) -> SourceError:
    return SourceError(
        "The source's scheduler/scheduler_config.json has a wrong _class_name: "
        f"{blueprint.scheduler['_class_name'][:100]} {problem}"
    )


def _card_sampling(blueprint: Blueprint) -> Sampling:
    """The settings of its family's card, unless its configs show another model than the card's."""
    family, facts = blueprint.family(), blueprint.index | blueprint.scheduler
    if family.sampling is None:
        return Sampling()
    for field, mark in family.sampling.marks.items():
        if facts.get(field) != mark:
            blueprint.notes.append(
                f"It does not get the steps and guidance of {family.title}, whose {field} is {mark}: the "
                f"source's is {facts.get(field, 'not set')}."
            )
            return Sampling()
    return Sampling(steps=family.sampling.steps, guidance=family.sampling.guidance)


def _decide_flow(recipe: Recipe, blueprint: Blueprint) -> Sampling:
    family, config = blueprint.family(), blueprint.scheduler
    if not schedulers.is_flow(config):
        raise _wrong_class(blueprint, f"cannot sample {family.title}. Take that file from {family.repo}.")
    if config["_class_name"] != schedulers.FLOW_CLASS and not recipe.scheduler:
        raise _wrong_class(blueprint, "is not supported. Set `scheduler: euler` in the recipe.")
    sampling = recipe.sampling.over(_card_sampling(blueprint))
    blueprint.scheduler = schedulers.changed(
        config, recipe.scheduler, spacing=sampling.spacing, sigmas=sampling.sigmas
    )
    return sampling


def _require_samplable(claim: Claim[Preset], config: Config) -> None:
    preset = claim.value
    if preset.scheduler is None:
        problem = "No scheduler here starts at that timestep. Use one of its makers' files for more steps"
    elif preset.is_edm == schedulers.is_edm(config):
        return
    elif preset.is_edm:
        problem = "It lacks the tensors that give its noise schedule. Name its diffusers folder in `config`"
    else:
        problem = "The source has an EDM noise schedule. Use the model that it was distilled from as `source`"
    raise SourceError(
        f"The model is {preset.title}: {claim.evidence}. {problem}; if it is not such a model, name its "
        "`scheduler`."
    )


def _decide(recipe: Recipe, blueprint: Blueprint, said: Description) -> Sampling:
    if schedulers.is_flow(blueprint.scheduler):
        family = blueprint.family()
        raise _wrong_class(
            blueprint,
            f"is for flow matching, and cannot sample {family.title}. Take that file from {family.repo}.",
        )
    if blueprint.scheduler["_class_name"] not in schedulers.CLASSES:
        if not recipe.scheduler or "beta_end" not in blueprint.scheduler:
            raise _wrong_class(
                blueprint,
                "is not supported. If that file has Stable Diffusion's betas, name a `scheduler` in the "
                "recipe.",
            )
        blueprint.scheduler = schedulers.changed(blueprint.scheduler, recipe.scheduler)
    guidance_width = blueprint.settings(blueprint.denoiser).time_cond_proj_dim
    said = with_guidance_projection(said, guidance_width)
    name, options = recipe.scheduler, dict[str, Any]()
    if claim := said.preset:
        name = name or (None if suits(blueprint.scheduler, claim.value) else claim.value.scheduler)
        options = dict(claim.value.options)
        if (predicts := options.pop("prediction_type", None)) and not recipe.source.prediction_type:
            said = replace(said, prediction=Claim(predicts, claim.evidence))
        blueprint.notes.append(f"It is {claim.value.title}: {claim.evidence}.")
    config = _noise_schedule(recipe.source, blueprint, said)
    if claim and not recipe.scheduler:
        _require_samplable(claim, config)
    sampling = recipe.sampling.over(_own_sampling(blueprint, said))
    if name and not recipe.scheduler and not schedulers.is_edm(config):
        # The source's sigmas would move the timesteps that the model was distilled for.
        config = schedulers.changed(config, sigmas="normal")
    blueprint.scheduler = (
        schedulers.changed(config, name, spacing=sampling.spacing, sigmas=sampling.sigmas) | options
    )
    return sampling.over(
        few_step_sampling(blueprint.scheduler["_class_name"], guidance_is_input=bool(guidance_width))
    )
