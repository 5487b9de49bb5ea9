"""A look at a source, for writing its recipe."""

from dataclasses import dataclass

from publisher.recipe.spec import Source
from publisher.sources import configs, detection, folders, layout, onnx_pipeline
from publisher.sources.archives import unpacked
from publisher.sources.known import FAMILY_BY_SHA256
from publisher.sources.pinning import locate, pin_location
from publisher.sources.places import Place, local_place, reporting_file_errors
from publisher.sources.single_file import SingleFile
from publisher.sources.tensors import under


@dataclass(frozen=True)
class Survey:
    """`source` is pinned. `family` is None for a lone VAE; `license` is the one that the Hub shows."""

    source: Source
    family: str | None
    license: str | None = None
    has_vae: bool = True
    has_text_encoder: bool = True
    has_ema: bool = False


def survey(source: Source) -> Survey:
    """Downloads only configs, unless the source is a single file that is not an official one."""
    with reporting_file_errors():
        origin = pin_location(source)
        place = locate(source, origin)
        stated_license = None
        if source.repo and origin.revision:
            from publisher.sources.hub import license_of

            stated_license = license_of(source.repo, origin.revision)
            source = source.model_copy(
                update={"revision": origin.revision, "file": str(place.path) if place.path.parts else None}
            )
        if source.repo and place.is_file():
            source = source.model_copy(update={"sha256": place.sha256()})
            if official := FAMILY_BY_SHA256.get(place.sha256()):
                return Survey(source.model_copy(update={"family": official}), official, stated_license)
        place = unpacked(place)
        config_folder = local_place(source.config) if source.config else None
        if place.is_file():
            return _survey_file(SingleFile(place), source, config_folder, stated_license)
        return Survey(source, _family_of_folder(place, source, config_folder), stated_license)


def _family_of_folder(folder: Place, source: Source, config_folder: Place | None) -> str | None:
    if not layout.is_pipeline(folder):
        folders.read_vae_config(folder)
        return None
    if layout.is_export(folder):
        return configs.family_of(onnx_pipeline.read_blueprint(folder, source.family, config_folder))
    return configs.family_of(configs.read_blueprint(folder, safety_checker=False))


def _survey_file(
    file: SingleFile, source: Source, config_folder: Place | None, stated_license: str | None
) -> Survey:
    if not file.unet:
        if not source.family:
            detection.lone_vae_config(file, source, config_folder)
        return Survey(source, None, stated_license)
    if config_folder:
        family = configs.family_of(detection.blueprint_for(file, source, config_folder)[0])
    else:
        family = detection.detect_family(file, source)
        source = source.model_copy(update={"family": family})
    return Survey(
        source,
        family,
        stated_license,
        has_vae=bool(file.vae),
        has_text_encoder=bool(under(file.tensors, "cond_stage_model.", "conditioner.embedders.")),
        has_ema=bool(under(file.tensors, "model_ema.diffusion_model")),
    )
