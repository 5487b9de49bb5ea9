"""What a single file is: its family, its configs and what it predicts. Nothing here guesses."""

from dataclasses import dataclass

from publisher.errors import SourceError
from publisher.families import FAMILIES
from publisher.recipe.spec import Source
from publisher.sources import layout
from publisher.sources.configs import ABSENT, Blueprint, Config, architecture_of, read_blueprint
from publisher.sources.folders import read_vae_config
from publisher.sources.known import FAMILY_BY_SHA256
from publisher.sources.pinning import family_place
from publisher.sources.places import Place
from publisher.sources.single_file import SingleFile

_CONTEXT = ".attn2.to_k.weight"
_INPUT = "input_blocks.0.0.weight"
_FAMILY_BY_CONTEXT_WIDTH = {768: "sd15", 1024: "sd21", 2048: "sdxl-base", 1280: "sdxl-refiner"}
_INPAINTING_CHANNELS = 9
_PREDICTIONS = {"v": "v_prediction", "v_prediction": "v_prediction", "eps": "epsilon", "epsilon": "epsilon"}
# Markers of models that share SDXL's tensors and not its noise schedule.
_OTHER_SCHEDULES = ("edm_mean", "edm_vpred.sigma_max")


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


@dataclass(frozen=True)
class Prediction:
    """What a source says that its UNet predicts, and where it says so."""

    type: str
    evidence: str


def stated_prediction(file: SingleFile) -> Prediction | None:
    """Metadata comes last, because merge tools copy it from whichever model came first."""
    if family := FAMILY_BY_SHA256.get(file.place.sha256()):
        return Prediction(
            "v_prediction" if family == "sd21" else "epsilon", f"it is the official {family} file"
        )
    if "v_pred" in file.tensors:
        return Prediction("v_prediction", "it has a v_pred tensor")
    if stated := layout.web_ui_config(file.place):
        return Prediction(_PREDICTIONS[stated[1]], f"{stated[0].path.name} beside it says so")
    if kind := _PREDICTIONS.get(file.metadata.get("modelspec.prediction_type", "").lower()):
        return Prediction(kind, "its modelspec.prediction_type metadata says so")
    return None


def detect_family(file: SingleFile, source: Source) -> str:
    official = FAMILY_BY_SHA256.get(file.place.sha256())
    if official and source.family and source.family != official:
        raise SourceError(
            f"{file.place} is the official {official} file, not {source.family}. Correct `family`."
        )
    if official:
        return official
    width = file.unet_width(_CONTEXT)
    found = _FAMILY_BY_CONTEXT_WIDTH.get(width or 0)
    inpaints = file.unet_width(_INPUT) == _INPAINTING_CHANNELS
    if found == "sd15" and inpaints:
        found = "sd15-inpaint"
    if source.family:
        is_other = found and architecture_of(found) != architecture_of(source.family)
        if found and (is_other or (source.family == "sd15-inpaint" and not inpaints)):
            title = "Stable Diffusion 2" if found == "sd21" else FAMILIES[found].title
            raise SourceError(
                f"{file.place} has the tensors of {title}, not {source.family}. Correct `family`."
            )
        return source.family
    if not found:
        raise SourceError(
            f"The UNet of {file.place} takes text features of width {width}, as no known family does. "
            "Name a diffusers folder that describes it in `config`."
        )
    if found != "sd21":
        return found
    stated = stated_prediction(file)
    prediction = stated.type if stated else source.prediction_type
    if prediction is None:
        raise UndecidedFamilyError(
            f"{file.place} is Stable Diffusion 2, and its tensors cannot tell which.",
            {"sd21": "768 pixels, v-prediction", "sd21-base": "512 pixels, epsilon"},
        )
    return "sd21" if prediction == "v_prediction" else "sd21-base"


def blueprint_for(
    file: SingleFile, source: Source, config_folder: Place | None
) -> tuple[Blueprint, str | None]:
    """The configs that fit the file, and its family where that chose them."""
    family = None if config_folder else detect_family(file, source)
    if family and (marker := next((name for name in _OTHER_SCHEDULES if name in file.tensors), None)):
        raise SourceError(
            f"{file.place} uses an EDM noise schedule (it has {marker}). Name a diffusers folder with its "
            "scheduler and VAE configs in `config`."
        )
    folder = config_folder or family_place(family or "")
    blueprint = read_blueprint(folder, safety_checker=False)
    # A single file holds no safety checker.
    if "safety_checker" in blueprint.index:
        blueprint.index |= {"safety_checker": ABSENT, "feature_extractor": ABSENT}
        blueprint.index["requires_safety_checker"] = False
        blueprint.files.pop("feature_extractor/preprocessor_config.json", None)
    _fit_unet(file, blueprint, folder)
    return blueprint, family


def _fit_unet(file: SingleFile, blueprint: Blueprint, folder: Place) -> None:
    config = blueprint.configs["unet"]
    advice = "Name a diffusers folder that describes this model in `config`."
    width, expected = file.unet_width(_CONTEXT), config.get("cross_attention_dim")
    if width and isinstance(expected, int) and width != expected:
        raise SourceError(
            f"The UNet of {file.place} takes text features of width {width}, and that of {folder} "
            f"takes {expected}. {advice}"
        )
    if file.unet_width("label_emb.0.0.weight") and not config.get("addition_embed_type"):
        raise SourceError(
            f"{file.place} is conditioned on more than text, as unCLIP is, which is not supported."
        )
    channels = file.unet_width(_INPUT)
    if channels and channels != config.get("in_channels", 4):
        if channels != _INPAINTING_CHANNELS:
            raise SourceError(
                f"The UNet of {file.place} takes {channels} channels, and that of {folder} takes "
                f"{config.get('in_channels', 4)}. Depth, upscaling and editing models are not supported."
            )
        config["in_channels"] = channels
        size = "XL" if "XL" in blueprint.index["_class_name"] else ""
        blueprint.index["_class_name"] = f"StableDiffusion{size}InpaintPipeline"
    if guidance := file.unet_width(".cond_proj.weight"):
        config["time_cond_proj_dim"] = guidance


def lone_vae_config(file: SingleFile, source: Source, config_folder: Place | None) -> Config:
    """SD's and SDXL's VAEs have the same tensors and scale their latents differently."""
    if config_folder or source.family:
        return read_vae_config(config_folder or family_place(source.family or ""))
    if source.repo and (file.place.parent / layout.CONFIG).is_file():
        return read_vae_config(file.place.parent)
    raise UndecidedFamilyError(
        f"{file.place} is a VAE, and its tensors cannot tell for which models.",
        {"sd15": "Stable Diffusion 1 and 2", "sdxl-base": "SDXL"},
    )
