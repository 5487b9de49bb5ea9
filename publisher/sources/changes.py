"""What a recipe changes besides LoRAs: the VAE, the text encoder's depth and the scheduler."""

from dataclasses import replace

from publisher.cache import key_of
from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.recipe.spec import Recipe
from publisher.sources import naming
from publisher.sources.configs import Config, architecture_of
from publisher.sources.detection import Prediction
from publisher.sources.folders import read_vae
from publisher.sources.places import Place
from publisher.sources.single_file import SingleFile

DEFAULT_SCALING_FACTOR = 0.18215

# What describes the model's training, and so outlives a change of scheduler.
_NOISE_SCHEDULE = (
    *("beta_start", "beta_end", "beta_schedule", "trained_betas", "num_train_timesteps", "prediction_type"),
    *("rescale_betas_zero_snr", "steps_offset", "timestep_spacing", "set_alpha_to_one"),
)
_ZERO_SNR_SCHEDULERS = (
    *("DDIMScheduler", "DDPMScheduler", "DPMSolverMultistepScheduler", "EulerDiscreteScheduler"),
    *("EulerAncestralDiscreteScheduler", "LCMScheduler", "TCDScheduler", "UniPCMultistepScheduler"),
)


def swapped_vae(place: Place, original: Config) -> Network:
    """A bare file takes the config of the VAE that it replaces."""
    if place.is_file():
        file = SingleFile(place)
        if not file.vae:
            raise SourceError(f"`vae` names {place}, which holds no VAE.")
        return file.vae_network(original)
    vae = read_vae(place)
    for field, default in (("scaling_factor", DEFAULT_SCALING_FACTOR), ("latent_channels", 4)):
        theirs, ours = vae.config.get(field, default), original.get(field, default)
        if theirs != ours:
            raise SourceError(
                f"{place} is a VAE for other models: its {field} is {theirs}, and the source's is {ours}. "
                "Choose one for this family. If only its config is wrong, name its weights file."
            )
    return vae


def with_clip_skip(networks: dict[str, Network], clip_skip: int, family: str) -> dict[str, Network]:
    """1 is CLIP's last layer. SD2 and SDXL were trained on the one before, so they start at 2."""
    architecture = architecture_of(family)
    dropped = clip_skip - (1 if architecture == "sd1" else 2)
    if dropped > 0 and architecture.startswith("sdxl"):
        raise SourceError(
            f"SDXL cannot have clip_skip {clip_skip} built in: its pooled embedding needs every layer. "
            "It uses 2 already. Its text encoders output every layer, so choose another at run time."
        )
    if dropped <= 0 or "text_encoder" not in networks:
        return networks
    encoder = networks["text_encoder"]
    layers = encoder.config.get("num_hidden_layers", 12) - dropped
    if layers < 1:
        raise SourceError(f"clip_skip {clip_skip} leaves no layer; the most is {clip_skip + layers - 1}.")
    shortened = replace(
        encoder,
        config=encoder.config | {"num_hidden_layers": layers},
        tensors=naming.first_layers(encoder.tensors, layers),
        fingerprint=key_of(encoder.fingerprint, layers),
    )
    return networks | {"text_encoder": shortened}


def scheduler_for(recipe: Recipe, config: Config, stated: Prediction | None, *, zero_snr: bool) -> Config:
    asked = recipe.source.prediction_type
    if asked and stated and asked != stated.type:
        raise SourceError(
            f"The recipe says `prediction_type: {asked}`, but the source is {stated.type}: "
            f"{stated.evidence}. Correct or remove the field."
        )
    if prediction := stated.type if stated else asked:
        config = config | {"prediction_type": prediction}
    if zero_snr:
        config = config | {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}

    class_name = recipe.scheduler or config["_class_name"]
    if config.get("rescale_betas_zero_snr") and class_name not in _ZERO_SNR_SCHEDULERS:
        if recipe.scheduler:
            raise SourceError(
                f"The source was trained with zero terminal SNR, which {class_name} lacks. "
                f"Choose from: {', '.join(_ZERO_SNR_SCHEDULERS)}."
            )
        class_name = "DDIMScheduler" if zero_snr else class_name
    if class_name == config["_class_name"]:
        return config
    if "sigma_data" in config:
        raise SourceError(
            f"The source uses an EDM noise schedule, which {class_name} lacks. Remove `scheduler`."
        )
    kept = {key: config[key] for key in _NOISE_SCHEDULE if key in config}
    # Unless told otherwise, DDIM and DDPM clip latents as if they were pixels, and PNDM adds slow steps.
    return {"_class_name": class_name, "clip_sample": False, "skip_prk_steps": True} | kept
