"""The pieces of T5's tokenizer, as tokenizer.json holds them. A lone spiece.model is put into that form."""

import base64
import struct
from contextlib import suppress
from typing import Any

from publisher.artifact.external_data import fields
from publisher.errors import SourceError
from publisher.schedulers import Config
from publisher.sources.locations.places import Place

MODEL = "spiece.model"
_PARTS = ("version", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model")
# The numbers of fields in SentencePiece's ModelProto and in its NormalizerSpec.
_PIECE, _NORMALIZER, _CHARACTER_MAP = 1, 3, 2
# In a piece's message, the score follows the text, after this key.
_SCORE_KEY = 0x15
_FIRST_PIECES = ["<pad>", "</s>", "<unk>"]
_SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_FIRST, _SECOND = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
_END = {"SpecialToken": {"id": "</s>", "type_id": 0}}
_ENDING = {
    "type": "TemplateProcessing",
    "single": [_FIRST, _END],
    "pair": [_FIRST, _END, _SECOND, _END],
    "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
}


def vocabulary_of(document: Config) -> dict[str, int]:
    return {piece: number for number, (piece, _) in enumerate(document["model"]["vocab"])}


def read_pieces(file: Place, extra_ids: int) -> tuple[Config, dict[int, Config]]:
    """The tokenizer.json without its added tokens, and those by id. `extra_ids` counts T5's sentinels."""
    model = file.parent / MODEL
    document = _converted(model, extra_ids) if model.is_file() and not file.is_file() else file.read_json()
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        added = {int(token.pop("id")): token for token in document.get("added_tokens", ())}
        pieces = document["model"]["vocab"]
        if (
            pieces
            and document["model"].get("type", "Unigram") == "Unigram"
            and all(isinstance(piece, str) and isinstance(score, int | float) for piece, score in pieces)
            and all(isinstance(token["content"], str) for token in added.values())
        ):
            # The padding and truncation that it was last called with are left out.
            return {name: document.get(name) for name in _PARTS} | {"version": "1.0"}, added
    raise SourceError(f"{file} is not a T5 tokenizer.")


def _converted(model: Place, extra_ids: int) -> Config:
    data: Any = model.read_bytes()
    pieces, character_map = [], b""
    try:
        for number, start, end in fields(data, 0, len(data)):
            if number not in (_PIECE, _NORMALIZER):
                continue
            inner = {field: (first, last) for field, first, last in fields(data, start, end)}
            if number == _NORMALIZER:
                character_map = data[slice(*inner[_CHARACTER_MAP])]
                continue
            first, last = inner[1]
            has_score = last < end and data[last] == _SCORE_KEY
            (score,) = struct.unpack_from("<f", data, last + 1) if has_score else (0.0,)
            pieces.append([data[first:last].decode(), score])
    except (ValueError, LookupError, struct.error):
        character_map = b""
    # The normalizer comes last, so a file that has it is whole.
    if not character_map or [piece for piece, _ in pieces[:3]] != _FIRST_PIECES:
        raise SourceError(f"{model} is damaged, or is not T5's. Copy or download it again.")
    special = {*range(len(_FIRST_PIECES)), *range(len(pieces), len(pieces) + extra_ids)}
    pieces += [[f"<extra_id_{number}>", 0.0] for number in reversed(range(extra_ids))]
    normalizers = [
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map).decode()},
        {"type": "Strip", "strip_left": False, "strip_right": True},
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"},
    ]
    return {
        "added_tokens": [
            {"id": number, "content": pieces[number][0], "normalized": False, "special": True}
            for number in sorted(special)
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": _SPACES,
        "post_processor": _ENDING,
        "decoder": _SPACES,
        "model": {"type": "Unigram", "unk_id": 2, "vocab": pieces, "byte_fallback": False},
    }
