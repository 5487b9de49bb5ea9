"""The UNet that a recipe puts in place of its source's, and the sampling that comes with it."""

from dataclasses import replace

from publisher.checkpoint import SCHEDULER_FILE, Network
from publisher.errors import SourceError
from publisher.families.slots import UNET
from publisher.schedulers import Config
from publisher.sources.changes.vae_swap import LATENT_STATISTICS
from publisher.sources.formats import detection, diffusers_folder
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.config_files import read_config, read_network_config
from publisher.sources.formats.description import (
    Claim,
    Description,
    describe_file,
    describe_name,
    describe_scheduler,
)
from publisher.sources.formats.pipeline_index import class_in, read_index
from publisher.sources.formats.scheduler_config import read_scheduler
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place


def swapped_unet(place: Place, blueprint: Blueprint, source: Description) -> tuple[Network, Description]:
    """The UNet, and what holds for the pipeline with it, given what the `source` says of its own UNet.

    A bare file takes the config of the UNet that it replaces.
    """
    pipeline = place if model_files.is_pipeline(place) else model_files.pipeline_around(place)
    if place.is_file():
        file = SingleFile(place)
        if not file.unet:
            raise SourceError(f"`unet` names {place}, which holds no UNet.")
        beside = model_files.model_config(place)
        if beside:
            _take_config(blueprint, _read_unet_config(beside), place)
        detection.fit_unet(file, blueprint, "the source")
        unet, said = file.unet_network(blueprint.configs["unet"], ema=False), describe_file(file)
    else:
        folder = place / "unet" if place == pipeline else place
        _take_config(blueprint, _read_unet_config(folder / model_files.CONFIG), place)
        unet = diffusers_folder.read_network(folder, UNET.classes[0], blueprint.configs["unet"])
        said = describe_name(place)
    if pipeline and (pipeline / SCHEDULER_FILE).is_file():
        inherited = _take_sampling(blueprint, pipeline)
    else:
        inherited = _still_true(source, said)
    return unet, replace(said.over(inherited), size=source.size, clip_skip=said.clip_skip or source.clip_skip)


def _take_sampling(blueprint: Blueprint, pipeline: Place) -> Description:
    """A UNet's own pipeline says all about how it is sampled."""
    index, _ = read_index(pipeline)
    blueprint.scheduler, _ = read_scheduler(pipeline / SCHEDULER_FILE, class_in(index, "scheduler"))
    # The pipelines for latent consistency models have sampling defaults of their own.
    if any(each["_class_name"].startswith("LatentConsistency") for each in (index, blueprint.index)):
        blueprint.index["_class_name"] = index["_class_name"]
    blueprint.originals.pop(SCHEDULER_FILE, None)
    blueprint.notes.append("Its scheduler is that of the UNet's own pipeline.")
    said, file = describe_scheduler(blueprint.scheduler), pipeline / "vae" / model_files.CONFIG
    vae = diffusers_folder.read_vae_config(pipeline) if file.is_file() else {}
    if "scaling_factor" in vae and (
        vae.get("latents_mean") or blueprint.configs.get("vae", {}).get("latents_mean")
    ):
        statistics = {key: vae.get(key) for key in LATENT_STATISTICS}
        return replace(said, latents=Claim(statistics, "its pipeline's VAE says so"))
    return said


def _still_true(source: Description, own: Description) -> Description:
    """A UNet that says nothing is taken for a fine-tune of the source's, unless the recipe knows better."""
    stated, inherited = own.prediction, source.prediction and replace(source.prediction, firm=False)
    unusual = inherited.value if inherited and inherited.value != "epsilon" else None
    if not stated and own.preset and not own.preset.value.is_edm:
        if unusual:
            # The makers' files predict noise, but others have distilled such models under like names.
            evidence = f"the first suits its own UNet, the second the one in `unet` ({own.preset.evidence})"
            inherited = Claim(f"{unusual} or epsilon", evidence)
        else:
            stated = Claim("epsilon", own.preset.evidence)
    if stated and stated.value == "epsilon" and (own.preset or unusual):
        return Description(prediction=stated, zero_snr=Claim(False, stated.evidence))
    return replace(
        source,
        prediction=inherited,
        zero_snr=source.zero_snr and replace(source.zero_snr, firm=False),
    )


def _read_unet_config(file: Place) -> Config:
    if (class_name := read_config(file).get("_class_name")) not in UNET.classes:
        raise SourceError(
            f"{file} has a wrong _class_name: `unet` needs a {UNET.classes[0]}, not {class_name}."
        )
    return read_network_config(file, class_name)


def _take_config(blueprint: Blueprint, config: Config, place: Place) -> None:
    original = blueprint.configs["unet"]
    for field in ("cross_attention_dim", "projection_class_embeddings_input_dim"):
        if config.get(field) != original.get(field):
            raise SourceError(
                f"{place} is a UNet for other models: its {field} is {config.get(field)}, and the "
                f"source's is {original.get(field)}. Choose one for this family."
            )
    detection.fit_channels(blueprint, config.get("in_channels", 4), str(place))
    blueprint.configs["unet"] = config
