"""Whether a pipeline's parts, each valid by itself, fit each other."""

from collections.abc import Mapping

from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF
from publisher.sources.formats.config_files import Config
from publisher.sources.formats.tokenizer_files import Tokenizer
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

_CLIP_POSITIONS = 77
_CLIP_END = 49407
# With this one, transformers takes the highest token of a prompt for its end.
_LEGACY_END = 2


def _wrong(file: Place, field: str, problem: str) -> SourceError:
    return SourceError(f"{file} has a wrong {field}: {problem}.")


def require_fitting_networks(index: Config, configs: Mapping[str, Config], folder: Place) -> None:
    unet = configs["unet"]
    is_xl = unet.get("addition_embed_type") == "text_time"
    if is_xl != ("XL" in index["_class_name"]):
        problem = f"{index['_class_name']} does not fit the UNet, which is {'' if is_xl else 'not '}SDXL's"
        raise _wrong(folder / model_files.INDEX, "_class_name", problem)
    widths = [configs[name].get("hidden_size", 512) for name in TOKENIZER_OF if name in configs]
    taken = unet.get("cross_attention_dim", 1280)
    if (
        ("text_encoder_2" if is_xl else "text_encoder") in configs
        and isinstance(taken, int)
        and taken != sum(widths)
    ):
        problem = f"it is {taken}, and the hidden_size of the text encoders comes to {sum(widths)}"
        raise _wrong(folder / "unet" / model_files.CONFIG, "cross_attention_dim", problem)
    made = unet.get("out_channels", 4)
    if "vae" in configs and (latents := configs["vae"].get("latent_channels", 4)) != made:
        raise _wrong(
            folder / "vae" / model_files.CONFIG,
            "latent_channels",
            f"it is {latents}, and the UNet makes {made}",
        )


def require_fitting_tokenizers(
    tokenizers: Mapping[str, Tokenizer], configs: Mapping[str, Config], folder: Place
) -> None:
    lengths = []
    for encoder, name in TOKENIZER_OF.items():
        if encoder not in configs:
            continue
        tokenizer, config, file = tokenizers[name], configs[encoder], folder / encoder / model_files.CONFIG
        if max(tokenizer.vocabulary.values()) >= (rows := config.get("vocab_size", 49408)):
            raise _wrong(file, "vocab_size", f"{rows} is less than {name} has")
        # The pooled embedding is taken at this token.
        ends = (_LEGACY_END, _CLIP_END, tokenizer.vocabulary.get("<|endoftext|>"))
        if encoder == "text_encoder_2" and (end := config.get("eos_token_id", _CLIP_END)) not in ends:
            raise _wrong(file, "eos_token_id", f"{name} does not end a prompt with {end}")
        lengths.append(length := tokenizer.config["model_max_length"])
        least = min(config.get("max_position_embeddings", _CLIP_POSITIONS), _CLIP_POSITIONS)
        if length < least or length != lengths[0]:
            problem = f"it is {length}, where {max(least, lengths[0])} is needed"
            raise _wrong(folder / name / "tokenizer_config.json", "model_max_length", problem)
