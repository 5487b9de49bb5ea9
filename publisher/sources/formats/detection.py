"""What a single file is: its family and its configs. Nothing here guesses."""

from publisher.errors import SourceError
from publisher.families.family import TASK_BY_CHANNELS, Architecture, Family
from publisher.families.known import ARCHITECTURES, FAMILIES, FAMILY_BY_SHA256, recognise
from publisher.families.slots import UNET
from publisher.recipe.spec import Source
from publisher.schedulers import Config
from publisher.sources.changes.sampling import prediction_type
from publisher.sources.formats import transformer_file
from publisher.sources.formats.blueprint import FEATURE_EXTRACTOR_FILE, Blueprint
from publisher.sources.formats.blueprint_reading import read_blueprint
from publisher.sources.formats.description import describe_file
from publisher.sources.formats.diffusers_folder import read_vae_config
from publisher.sources.formats.pipeline_index import ABSENT
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations import model_files
from publisher.sources.locations.pinning import family_place
from publisher.sources.locations.places import Place

_CONTEXT = ".attn2.to_k.weight"
_INPUT = (".input_blocks.0.0.weight", ".conv_in.weight")
# By the channels of its latents, the families that a lone VAE may be for. Z-Image's repository is not gated.
_VAE_FAMILIES: dict[int | None, dict[str, str]] = {
    4: {"sd15": "Stable Diffusion 1 and 2", "sdxl-base": "SDXL"},
    16: {"z-image-turbo": "FLUX.1 and Z-Image", "sd35-medium": "Stable Diffusion 3"},
    32: {"flux2-klein-4b": "FLUX.2"},
}


class UndecidedFamilyError(SourceError):
    """Only the recipe's author can say which family a file belongs to. `choices` describes each."""

    def __init__(self, doubt: str, choices: dict[str, str]) -> None:
        super().__init__(doubt, choices)
        self._doubt, self._choices = doubt, choices

    def __str__(self) -> str:
        return self.asking("Under `source`, set", "`family: {}`")

    def asking(self, instruction: str, spelling: str) -> str:
        choices = (f"{spelling.format(family)} ({meaning})" for family, meaning in self._choices.items())
        return f"{self._doubt} {instruction} {' or '.join(choices)}."


def _recognised(architecture: Architecture, channels: int | None, prediction: str | None) -> Family:
    return recognise({**architecture.marks, "in_channels": channels, "prediction_type": prediction})


def detect_family(file: SingleFile, source: Source) -> str:
    official = FAMILY_BY_SHA256.get(file.place.sha256())
    if official and source.family and source.family != official:
        raise SourceError(
            f"{file.place} is the official {official} file, not {source.family}. Correct `family`."
        )
    if official:
        return official
    if file.transformer:
        return transformer_file.detect_family(file, source)
    width, channels = file.unet_width(_CONTEXT), file.unet_width(*_INPUT)
    architecture = next(
        (
            each
            for each in ARCHITECTURES.values()
            if each.context_width == width and UNET.name in each.networks
        ),
        None,
    )
    if source.family:
        named = FAMILIES[source.family]
        if architecture and (
            architecture != named.architecture or (named.marks or {}).get("in_channels", channels) != channels
        ):
            title = (
                _recognised(architecture, channels, None).title
                if architecture.name == named.architecture.name
                else architecture.title
            )
            raise SourceError(
                f"{file.place} has the tensors of {title}, not {source.family}. Correct `family`."
            )
        return source.family
    if not architecture:
        raise SourceError(
            f"The UNet of {file.place} takes text features of width {width}, as no known family does. "
            "Name a diffusers folder that describes it in `config`."
        )
    by_prediction = {kind: _recognised(architecture, channels, kind) for kind in ("v_prediction", "epsilon")}
    if by_prediction["v_prediction"] == by_prediction["epsilon"]:
        return by_prediction["epsilon"].name
    prediction = prediction_type(source, describe_file(file).prediction)
    if prediction is None:
        raise UndecidedFamilyError(
            f"{file.place} is {architecture.title}, and its tensors cannot tell which.",
            {family.name: f"{family.title}, {kind}" for kind, family in by_prediction.items()},
        )
    return _recognised(architecture, channels, prediction).name


def blueprint_for(file: SingleFile, source: Source, config_folder: Place | None) -> tuple[Blueprint, Place]:
    """The configs that fit the file, and the folder that they are from."""
    family = None if config_folder else detect_family(file, source)
    folder = config_folder or family_place(family or "")
    blueprint = read_blueprint(folder, safety_checker=False)
    blueprint.named_family = family or source.family or FAMILY_BY_SHA256.get(file.place.sha256())
    # A single file holds no safety checker.
    if "safety_checker" in blueprint.index:
        blueprint.index |= {"safety_checker": ABSENT, "feature_extractor": ABSENT}
        blueprint.index["requires_safety_checker"] = False
        blueprint.files.pop(FEATURE_EXTRACTOR_FILE, None)
    if file.transformer:
        transformer_file.fit_transformer(file, blueprint, source, str(folder))
    else:
        fit_unet(file, blueprint, str(folder))
    return blueprint, folder


def fit_channels(blueprint: Blueprint, channels: int, unet: str) -> None:
    """Give the pipeline the task of a UNet that takes these channels: inpainting, editing or neither."""
    denoiser, classes = blueprint.settings(blueprint.denoiser), blueprint.pipelines.by_task
    if channels == denoiser.in_channels:
        return
    task = "text-to-image" if channels == denoiser.out_channels else TASK_BY_CHANNELS.get(channels)
    if task is None or task not in classes:
        raise SourceError(
            f"The UNet of {unet} takes {channels} channels, where {denoiser.in_channels} are expected. Depth "
            "and upscaling models, and SDXL's editing models, are not supported."
        )
    blueprint.configs[blueprint.denoiser]["in_channels"] = channels
    blueprint.index["_class_name"] = classes[task]


def fit_unet(file: SingleFile, blueprint: Blueprint, folder: str) -> None:
    """Give the blueprint's UNet the inputs that the file's has. `folder` says where the blueprint is from."""
    if blueprint.denoiser != UNET.name:
        raise SourceError(f"{file.place} has a UNet, and {folder} is {blueprint.family().title}.")
    config = blueprint.configs[blueprint.denoiser]
    advice = "Name a diffusers folder that describes this model in `config`."
    width, expected = file.unet_width(_CONTEXT), config.get("cross_attention_dim")
    if width and isinstance(expected, int) and width != expected:
        raise SourceError(
            f"The UNet of {file.place} takes text features of width {width}, and that of {folder} "
            f"takes {expected}. {advice}"
        )
    if file.is_xl and not config.get("addition_embed_type"):
        raise SourceError(
            f"{file.place} is conditioned on more than text, as unCLIP is, which is not supported."
        )
    if channels := file.unet_width(*_INPUT):
        fit_channels(blueprint, channels, str(file.place))
    guidance = file.unet_width(".cond_proj.weight")
    if guidance or config.get("time_cond_proj_dim"):
        config["time_cond_proj_dim"] = guidance


def lone_vae_config(file: SingleFile, source: Source, config_folder: Place | None) -> Config:
    """VAEs for different models can have the same tensors, and scale their latents differently."""
    if file.vae_config:
        return file.vae_config
    if config_folder or source.family:
        return read_vae_config(config_folder or family_place(source.family or ""))
    if source.repo and (file.place.parent / model_files.CONFIG).is_file():
        return read_vae_config(file.place.parent)
    raise UndecidedFamilyError(
        f"{file.place} is a VAE, and its tensors cannot tell for which models.",
        _VAE_FAMILIES.get(file.latent_channels, _VAE_FAMILIES[4]),
    )
