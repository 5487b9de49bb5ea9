"""Whether a pipeline's parts, each valid by itself, fit each other."""

from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF, with_role
from publisher.families.slots import VAE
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
    edits = blueprint.task == "editing"
    if family.architecture.pipelines is not pipelines or (
        pipelines.tasks[stated] == "editing" and denoiser.in_channels == denoiser.out_channels
    ):
        problem = f"{stated} does not fit the UNet, which is that of {family.architecture.title}"
        raise _wrong(folder / model_files.INDEX, "_class_name", problem)
    if edits and "editing" not in pipelines.by_task:
        raise SourceError(
            f"{folder} is an editing model of {family.architecture.title}, which is not supported."
        )
    width = sum(blueprint.settings(each).state_width for each in with_role(blueprint.configs, "text_encoder"))
    if pipelines.prompt_encoder.name in blueprint.configs and denoiser.context_width != width:
        problem = f"it is {denoiser.context_width}, and the hidden_size of the text encoders comes to {width}"
        raise _wrong(folder / name / model_files.CONFIG, "cross_attention_dim", problem)
    latents = blueprint.settings(VAE.name).latent_channels if VAE.name in blueprint.configs else None
    if latents not in (None, denoiser.out_channels):
        problem = f"it is {latents}, and the UNet makes {denoiser.out_channels}"
        raise _wrong(folder / VAE.name / model_files.CONFIG, "latent_channels", problem)


def require_fitting_tokenizers(blueprint: Blueprint, folder: Place) -> None:
    lengths = []
    for encoder in with_role(blueprint.configs, "text_encoder"):
        name, file = TOKENIZER_OF[encoder], folder / encoder / model_files.CONFIG
        tokenizer, config = blueprint.tokenizers[name], blueprint.settings(encoder)
        if max(tokenizer.vocabulary.values()) >= config.vocab_size:
            raise _wrong(file, "vocab_size", f"{config.vocab_size} is less than {name} has")
        # The pooled embedding is taken at this token.
        ends = (_LEGACY_END, _CLIP_END, tokenizer.vocabulary.get("<|endoftext|>"))
        is_pooled = (
            blueprint.pipelines.reads_hidden_states and encoder == blueprint.pipelines.prompt_encoder.name
        )
        if is_pooled and config.eos_token_id not in ends:
            raise _wrong(file, "eos_token_id", f"{name} does not end a prompt with {config.eos_token_id}")
        lengths.append(length := tokenizer.config["model_max_length"])
        least = min(config.prompt_length, blueprint.family().architecture.prompt_length)
        if length < least or length != lengths[0]:
            problem = f"it is {length}, where {max(least, lengths[0])} is needed"
            raise _wrong(folder / name / "tokenizer_config.json", "model_max_length", problem)
