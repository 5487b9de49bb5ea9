"""The denoiser that a recipe puts in place of its source's, and the sampling that comes with it."""

from dataclasses import replace

from publisher.checkpoint import SCHEDULER_FILE, Network
from publisher.errors import SourceError
from publisher.families.slots import UNET
from publisher.recipe.spec import Source
from publisher.sources.changes import relatives
from publisher.sources.changes.draft import Draft
from publisher.sources.changes.vae_swap import LATENT_STATISTICS
from publisher.sources.formats import detection, diffusers_folder, transformer_file
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.config_files import read_config, read_network_config
from publisher.sources.formats.description import (
    Claim,
    Description,
    describe_file,
    describe_name,
    describe_scheduler,
)
from publisher.sources.formats.fitting import text_widths
from publisher.sources.formats.pipeline_index import class_in, read_index
from publisher.sources.formats.scheduler_config import read_scheduler
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

_DISTILLED = "is_distilled"


def swapped_denoiser(place: Place, draft: Draft, source: Source) -> Network:
    """The denoiser at the place. The draft takes its config, and what it says of its sampling.

    A bare file takes the config of the denoiser that it replaces.
    """
    blueprint, name, before = draft.blueprint, draft.blueprint.denoiser, draft.blueprint.family()
    pipeline = place if model_files.is_pipeline(place) else model_files.pipeline_around(place)
    pipeline = pipeline if pipeline and (pipeline / SCHEDULER_FILE).is_file() else None
    if name != UNET.name:
        # It must be of the source's family, unless its own pipeline says another with no freer licence.
        blueprint.named_family = None if pipeline and not before.is_non_commercial else before.name
    if place.is_file():
        denoiser, said = _from_file(place, blueprint, source)
    else:
        folder = diffusers_folder.slot_folder(place, name)
        _take_config(blueprint, folder / model_files.CONFIG, place)
        class_name, config = blueprint.class_of(name), blueprint.configs[name]
        denoiser = diffusers_folder.read_network(folder, class_name, config, notes=blueprint.notes)
        said = describe_name(place)
    inherited = _take_sampling(blueprint, pipeline) if pipeline else _still_true(draft.said, said)
    draft.said = replace(
        said.over(inherited), size=draft.said.size, clip_skip=said.clip_skip or draft.said.clip_skip
    )
    relatives.heed_name(place, draft, has_own_configs=bool(pipeline))
    return denoiser


def _from_file(place: Place, blueprint: Blueprint, source: Source) -> tuple[Network, Description]:
    file, name = SingleFile(place), blueprint.denoiser
    if not (file.unet if name == UNET.name else file.transformer):
        raise SourceError(f"`{name}` names {place}, which holds no {_title(name)}.")
    blueprint.notes += file.notes
    if beside := model_files.model_config(place):
        _take_config(blueprint, beside, place)
    if file.transformer:
        transformer_file.fit_transformer(file, blueprint, source, "the source")
        return file.transformer_network(blueprint.class_of(name), blueprint.configs[name]), Description()
    detection.fit_unet(file, blueprint, "the source")
    return file.unet_network(blueprint.configs[name], ema=False), describe_file(file)


def _title(name: str) -> str:
    return "UNet" if name == UNET.name else name


def _take_sampling(blueprint: Blueprint, pipeline: Place) -> Description:
    """A denoiser's own pipeline says all about how it is sampled."""
    index, _ = read_index(pipeline)
    blueprint.scheduler, _ = read_scheduler(pipeline / SCHEDULER_FILE, class_in(index, "scheduler"))
    # The pipelines for latent consistency models have sampling defaults of their own.
    if any(each["_class_name"].startswith("LatentConsistency") for each in (index, blueprint.index)):
        blueprint.index["_class_name"] = index["_class_name"]
    blueprint.originals.pop(SCHEDULER_FILE, None)
    blueprint.notes.append(f"Its scheduler is that of the {_title(blueprint.denoiser)}'s own pipeline.")
    if blueprint.pipelines.matches_flow:
        blueprint.index.pop(_DISTILLED, None)
        blueprint.index |= {_DISTILLED: index[_DISTILLED]} if _DISTILLED in index else {}
        return Description()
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


def _take_config(blueprint: Blueprint, file: Place, place: Place) -> None:
    name, wanted = blueprint.denoiser, blueprint.class_of(blueprint.denoiser)
    if (class_name := read_config(file).get("_class_name")) != wanted:
        raise SourceError(f"{file} has a wrong _class_name: `{name}` needs a {wanted}, not {class_name}.")
    config = read_network_config(file, wanted)
    if name == UNET.name:
        for field in ("cross_attention_dim", "projection_class_embeddings_input_dim"):
            _require_same(place, name, field, config.get(field), blueprint.configs[name].get(field))
        detection.fit_channels(blueprint, config.get("in_channels", 4), str(place))
        blueprint.configs[name] = config
        return
    before, channels = blueprint.family(), blueprint.latent_channels
    blueprint.configs[name] = config
    after = blueprint.family()
    if after.architecture != before.architecture or blueprint.named_family not in (None, after.name):
        raise SourceError(
            f"{place} is {after.title}, and the source is {before.title}. Name a `source` of its own family."
        )
    for field, takes, given in (
        *text_widths(blueprint),
        ("latent_channels", blueprint.latent_channels, channels),
    ):
        _require_same(place, name, field, takes, given)


def _require_same(place: Place, name: str, field: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise SourceError(
            f"{place} is a {_title(name)} for other models: its {field} is {theirs}, and the source's is "
            f"{ours}. Choose one for this family."
        )
