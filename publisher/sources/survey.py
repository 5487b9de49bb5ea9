"""A look at a source, for writing its recipe."""

from dataclasses import dataclass, field, replace
from typing import Any

from publisher import schedulers
from publisher.families.known import FAMILIES, FAMILY_BY_SHA256
from publisher.networks.tensor_views import under
from publisher.recipe.spec import Sampling, Source
from publisher.sources.changes import relatives, sampling
from publisher.sources.formats import detection, diffusers_folder, onnx_pipeline, presets
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.blueprint_reading import read_blueprint
from publisher.sources.formats.description import Claim, Description, describe_file, describe_name
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.archives import unpacked
from publisher.sources.locations.pinning import locate, pin_location
from publisher.sources.locations.places import Place, local_place, reporting_file_errors


@dataclass(frozen=True)
class Survey:
    """`source` is pinned. `family` is None for a lone VAE; `license` is the one that the Hub shows.

    `settings` are the recipe's fields that the source implies, and `reason` says why it implies them.
    `borrows` says that it is a transformer's file, which takes the networks that it lacks from elsewhere.
    """

    source: Source
    family: str | None
    license: str | None = None
    has_vae: bool = True
    has_text_encoder: bool = True
    has_ema: bool = False
    borrows: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    reason: str | None = None


def survey(source: Source) -> Survey:
    """Downloads only configs, unless the source is a single file that is not an official one."""
    with reporting_file_errors():
        origin = pin_location(source)
        place = locate(source, origin)
        stated_license = None
        if source.repo and origin.revision:
            from publisher.sources.locations.hub_commit import license_of

            stated_license = license_of(source.repo, origin.revision)
            source = source.model_copy(
                update={"revision": origin.revision, "file": str(place.path) if place.path.parts else None}
            )
        if source.repo and place.is_file():
            source = source.model_copy(update={"sha256": place.sha256()})
            if official := FAMILY_BY_SHA256.get(place.sha256()):
                found = Survey(source.model_copy(update={"family": official}), official, stated_license)
                is_transformer = FAMILIES[official].architecture.pipelines.matches_flow
                return _of_transformer(found, place, None) if is_transformer else found
        place = unpacked(place)
        config_folder = local_place(source.config) if source.config else None
        if place.is_file():
            return _survey_file(SingleFile(place), source, config_folder, stated_license)
        return _survey_folder(place, source, config_folder, stated_license)


def _with_settings(found: Survey, place: Place, said: Description, blueprint: Blueprint | None) -> Survey:
    """A folder's `blueprint` has a scheduler of its own, which the settings leave alone where it suits."""
    claim, zero_snr = (
        said.preset,
        bool(said.zero_snr or (blueprint and blueprint.scheduler.get("rescale_betas_zero_snr"))),
    )
    for name in model_files.own_names(place):
        if not claim and (preset := presets.suggested_by_name(name, zero_snr=zero_snr)):
            claim = Claim(preset, "so its name suggests; see its author's page for the settings")
    settings: dict[str, Any] = {}
    if (
        claim
        and claim.value.is_edm
        and not said.edm
        and not (blueprint and schedulers.is_edm(blueprint.scheduler))
    ):
        # A scheduler in the recipe would say that it is no EDM model, which is for its author to say.
        claim = None
    if (
        claim
        and claim.value.scheduler
        and not (blueprint and sampling.suits(blueprint.scheduler, claim.value))
    ):
        settings["scheduler"] = claim.value.scheduler
    size = Sampling(size=said.size.value) if said.size else Sampling()
    own = size.over(claim.value.sampling if claim else Sampling()).given()
    if "size" in own:
        own["size"] = "{}x{}".format(*own["size"])
    settings |= {"sampling": own} if own else {}
    if (
        said.clip_skip
        and said.clip_skip.value > 1
        and found.family
        and FAMILIES[found.family].architecture.clip_skip == 1
    ):
        settings["clip_skip"] = said.clip_skip.value
    return replace(
        found, settings=settings, reason=f"It is {claim.value.title}: {claim.evidence}." if claim else None
    )


def _of_transformer(found: Survey, place: Place, blueprint: Blueprint | None) -> Survey:
    """With the settings on its card. `blueprint` is None where the family's own configs will be used."""
    family = FAMILIES[found.family or ""]
    relative, card = relatives.relative_named(place, family), family.sampling
    facts = blueprint.index | blueprint.scheduler if blueprint else None
    if relative and (relative.sampling or not blueprint):
        card = relative.sampling
    elif card and facts and any(facts.get(name) != value for name, value in card.marks.items()):
        card = None
    return replace(
        found,
        borrows=place.is_file(),
        settings={"sampling": {"steps": card.steps, "guidance": card.guidance}} if card else {},
        reason=f"By its name it is {relative.title}." if relative else None,
    )


def _survey_folder(
    folder: Place, source: Source, config_folder: Place | None, stated_license: str | None
) -> Survey:
    if not model_files.is_pipeline(folder):
        diffusers_folder.read_vae_config(folder)
        return Survey(source, None, stated_license)
    if model_files.is_export(folder):
        blueprint = onnx_pipeline.read_blueprint(folder, source.family, config_folder)
    else:
        blueprint = read_blueprint(folder, safety_checker=False)
    if blueprint.pipelines.matches_flow:
        blueprint.named_family = source.family
        return _of_transformer(Survey(source, blueprint.family().name, stated_license), folder, blueprint)
    said = sampling.with_guidance_projection(
        describe_name(folder), blueprint.settings(blueprint.denoiser).time_cond_proj_dim
    )
    if not said.preset and blueprint.scheduler["_class_name"] in schedulers.CONSISTENCY_CLASSES:
        said = replace(said, preset=Claim(presets.LCM, "its scheduler says so"))
    return _with_settings(Survey(source, blueprint.family().name, stated_license), folder, said, blueprint)


def _survey_file(
    file: SingleFile, source: Source, config_folder: Place | None, stated_license: str | None
) -> Survey:
    if file.transformer:
        blueprint = detection.blueprint_for(file, source, config_folder)[0] if config_folder else None
        family = blueprint.family().name if blueprint else detection.detect_family(file, source)
        source = source if blueprint else source.model_copy(update={"family": family})
        return _of_transformer(Survey(source, family, stated_license), file.place, blueprint)
    if not file.unet:
        if not source.family:
            detection.lone_vae_config(file, source, config_folder)
        return Survey(source, None, stated_license)
    said = sampling.with_guidance_projection(describe_file(file), file.unet_width(".cond_proj.weight"))
    if config_folder:
        family = detection.blueprint_for(file, source, config_folder)[0].family().name
        said = replace(said, size=None)
    else:
        family = detection.detect_family(file, source)
        source = source.model_copy(update={"family": family})
        if said.preset and said.preset.value is presets.TURBO:
            said = replace(said, size=Claim(presets.TURBO_SIZE, said.preset.evidence))
    stated: dict[str, Any] = {"zero_terminal_snr": True} if said.zero_snr else {}
    if said.prediction and said.prediction.value in ("v_prediction", "sample"):
        stated["prediction_type"] = said.prediction.value
    found = Survey(
        source.model_copy(update=stated),
        family,
        stated_license,
        has_vae=bool(file.vae or model_files.web_ui_vae(file.place)),
        has_text_encoder=file.has_text_encoder,
        has_ema=bool(under(file.tensors, "model_ema.diffusion_model")),
    )
    return _with_settings(found, file.place, said, None)
