"""Whether a pipeline's parts, each valid by itself, fit each other."""

from collections.abc import Iterator

from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF, with_role
from publisher.families.slots import PROJECTING_CLIP, VAE
from publisher.schedulers import Config
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

_CLIP_END = 49407
# With this one, transformers takes the highest token of a prompt for its end.
_LEGACY_END = 2


def _wrong(file: Place, field: str, problem: str) -> SourceError:
    return SourceError(f"{file} has a wrong {field}: {problem}.")


def require_fitting_networks(blueprint: Blueprint, folder: Place) -> None:
    name, pipelines, family = blueprint.denoiser, blueprint.pipelines, blueprint.family()
    denoiser, stated = blueprint.settings(name), blueprint.index["_class_name"]
    edits, title = blueprint.task == "editing", "transformer" if pipelines.matches_flow else "UNet"
    if family.architecture.pipelines is not pipelines or (
        pipelines.tasks[stated] == "editing" and denoiser.in_channels == denoiser.out_channels
    ):
        problem = f"{stated} does not fit the {title}, which is that of {family.architecture.title}"
        raise _wrong(folder / model_files.INDEX, "_class_name", problem)
    if edits and "editing" not in pipelines.by_task:
        raise SourceError(
            f"{folder} is an editing model of {family.architecture.title}, which is not supported."
        )
    for field, takes, given in text_widths(blueprint):
        if takes != given:
            problem = f"it is {takes}, and the hidden_size of the text encoders comes to {given}"
            raise _wrong(folder / name / model_files.CONFIG, field, problem)
    if VAE.name in blueprint.configs:
        file, vae = folder / VAE.name / model_files.CONFIG, blueprint.settings(VAE.name)
        if vae.latent_channels != blueprint.latent_channels:
            problem = f"it is {vae.latent_channels}, and the {title} makes {blueprint.latent_channels}"
            raise _wrong(file, "latent_channels", problem)
        if lacks_shift(blueprint, blueprint.class_of(VAE.name), blueprint.configs[VAE.name]):
            raise _wrong(file, "shift_factor", f"it is missing, and a {stated} needs one")


def lacks_shift(blueprint: Blueprint, class_name: str, vae: Config) -> bool:
    """The transformers' pipelines shift the latents of a plain VAE as well as scale them."""
    is_shifted = blueprint.pipelines.matches_flow and class_name == VAE.classes[0]
    return is_shifted and vae.get("shift_factor") is None


def text_widths(blueprint: Blueprint) -> Iterator[tuple[str, int, int]]:
    """For each text input of the denoiser: its config's field, the width that it takes and the one given."""
    denoiser, clips, pipelines = blueprint.settings(blueprint.denoiser), blueprint.clips, blueprint.pipelines
    clip_width = sum(blueprint.settings(name).state_width for name in clips)
    if not pipelines.matches_flow:
        if pipelines.prompt_encoder.name in blueprint.configs:
            yield "cross_attention_dim", denoiser.context_width, clip_width
        return
    field = "joint_attention_dim" if hasattr(denoiser, "joint_attention_dim") else "cap_feat_dim"
    for name in set(with_role(blueprint.configs, "text_encoder")) - {*clips}:
        yield field, denoiser.context_width, blueprint.settings(name).state_width
    if pipelines.reads_hidden_states:
        # The CLIPs' states are padded to T5's width.
        yield field, denoiser.context_width, max(clip_width, denoiser.context_width)
    if clips:
        pooled = (
            each.pooled_width if blueprint.class_of(name) == PROJECTING_CLIP else each.state_width
            for name, each in zip(clips, map(blueprint.settings, clips), strict=True)
        )
        yield "pooled_projection_dim", denoiser.pooled_width, sum(pooled)


def require_fitting_tokenizers(blueprint: Blueprint, folder: Place) -> None:
    lengths, pipelines = [], blueprint.pipelines
    for encoder in with_role(blueprint.configs, "text_encoder"):
        name, file = TOKENIZER_OF[encoder], folder / encoder / model_files.CONFIG
        tokenizer, config = blueprint.tokenizers[name], blueprint.settings(encoder)
        if max(tokenizer.vocabulary.values()) >= config.vocab_size:
            raise _wrong(file, "vocab_size", f"{config.vocab_size} is less than {name} has")
        if encoder not in blueprint.clips:
            continue
        # The pooled embedding is taken at this token.
        ends = (_LEGACY_END, _CLIP_END, tokenizer.vocabulary.get("<|endoftext|>"))
        is_pooled = pipelines.matches_flow or (
            pipelines.reads_hidden_states and encoder == pipelines.prompt_encoder.name
        )
        if is_pooled and config.eos_token_id not in ends:
            raise _wrong(file, "eos_token_id", f"{name} does not end a prompt with {config.eos_token_id}")
        lengths.append(length := tokenizer.config["model_max_length"])
        least = min(config.prompt_length, blueprint.family().architecture.prompt_length)
        if length < least or length != lengths[0]:
            problem = f"it is {length}, where {max(least, lengths[0])} is needed"
            raise _wrong(folder / name / "tokenizer_config.json", "model_max_length", problem)
