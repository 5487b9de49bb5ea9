"""A text encoder that a recipe puts in place of its source's. The source's tokenizer stays."""

from contextlib import suppress

from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF
from publisher.families.slots import CLIP_TOKENIZER, QWEN_TOKENIZER, T5_TOKENIZER, TOKENIZER_CLASS
from publisher.sources.formats import diffusers_folder, text_encoder_file
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.blueprint_reading import fit_tokenizers, read_slot_config
from publisher.sources.formats.config_files import read_config
from publisher.sources.formats.single_file import unwrapped_tensors
from publisher.sources.formats.tokenizer_files import read_tokenizer
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place

# By its tokenizer: what an encoder is called, and the values of `model_type` in its config.
_KINDS = {
    CLIP_TOKENIZER: ("CLIP", ("clip_text_model", "clip")),
    QWEN_TOKENIZER: ("Qwen3", ("qwen3",)),
    T5_TOKENIZER: ("T5", ("t5",)),
}
# The fields on which the meaning of its outputs depends, in the configs that have them.
_SAME_FIELDS = ("hidden_size", "d_model", "num_hidden_layers", "num_layers")


def swapped_text_encoder(place: Place, name: str, blueprint: Blueprint) -> Network:
    """The encoder at the place, for the slot of this name. A bare file takes the config of the source's."""
    if name not in blueprint.configs:
        raise SourceError(f"The source has no {name} to replace, and so no config or tokenizer for one.")
    if place.is_file():
        return _from_file(place, name, blueprint)
    folder = diffusers_folder.slot_folder(place, name)
    _take_config(blueprint, name, folder / model_files.CONFIG, place)
    class_name, config = blueprint.class_of(name), blueprint.configs[name]
    encoder = diffusers_folder.read_network(folder, class_name, config, notes=blueprint.notes)
    return text_encoder_file.with_projection(encoder, name, blueprint, keeps_own=True)


def _from_file(place: Place, name: str, blueprint: Blueprint) -> Network:
    if beside := model_files.text_encoder_config(place):
        _take_config(blueprint, name, beside, place)
    contents = read_weights(place)
    stored, class_name, config = (
        unwrapped_tensors(contents.tensors),
        blueprint.class_of(name),
        blueprint.configs[name],
    )
    encoder = text_encoder_file.text_encoder_in(
        stored, place.fingerprint(), name, blueprint, has_own_config=bool(beside)
    )
    if encoder:
        blueprint.notes += contents.notes
        return encoder
    title = _KINDS[TOKENIZER_CLASS[class_name]][0]
    widths = " and ".join(map(str, text_encoder_file.encoders_by_width(stored, class_name, config)))
    raise SourceError(
        f"`{name}` needs a {title} of width {text_encoder_file.width_in(config, class_name)}, and {place} "
        "holds " + (f"one of width {widths}." if widths else "none.")
    )


def _take_config(blueprint: Blueprint, name: str, file: Place, place: Place) -> None:
    class_name, before = blueprint.class_of(name), blueprint.settings(name)
    title, model_types = _KINDS[TOKENIZER_CLASS[class_name]]
    if (model_type := read_config(file).get("model_type")) not in model_types:
        raise SourceError(
            f"{file} has a wrong model_type: `{name}` needs a {title}, not {model_type!s:.100}."
        )
    blueprint.configs[name] = read_slot_config(file, class_name, blueprint.pipelines)
    for field in _SAME_FIELDS:
        theirs, ours = (getattr(each, field, None) for each in (blueprint.settings(name), before))
        if field in type(before).model_fields and theirs != ours:
            raise SourceError(
                f"{place} is a text encoder for other models: its {field} is {theirs}, and the source's is "
                f"{ours}. Choose one for this family."
            )
    _require_same_vocabulary(blueprint, name, file.parent, place)
    fit_tokenizers(blueprint, place)


def _require_same_vocabulary(blueprint: Blueprint, name: str, folder: Place, place: Place) -> None:
    """An encoder's own tokenizer, if it has a readable one, lies in its folder or in its pipeline's."""
    ours = blueprint.tokenizers[TOKENIZER_OF[name]].vocabulary
    for holder in (folder, place / TOKENIZER_OF[name]):
        theirs = ours
        with suppress(SourceError):
            theirs = read_tokenizer(holder, TOKENIZER_CLASS[blueprint.class_of(name)]).vocabulary
        if any(theirs.get(token, number) != number for token, number in ours.items()):
            raise SourceError(
                f"{place} was trained with another vocabulary than that of the source's "
                f"{TOKENIZER_OF[name]}, which is the one that is kept. Choose an encoder for this family."
            )
