"""A tokenizer's files: read as transformers reads them, checked, and written for every version of it."""

import json
from dataclasses import dataclass, field
from typing import Any

from publisher.errors import SourceError
from publisher.families.slots import CLIP_TOKENIZER, QWEN_TOKENIZER, T5_TOKENIZER
from publisher.networks.config_fields import require_valid
from publisher.schedulers import Config
from publisher.sources.formats import chat_template, t5_pieces
from publisher.sources.formats.config_files import encode, read_config, read_text
from publisher.sources.formats.pipeline_fields import TokenizerFields
from publisher.sources.locations.places import Place

_CONFIG, _SPECIAL, _ADDED, _WHOLE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
)
_VOCABULARY, _MERGES = "vocab.json", "merges.txt"
_END = "<|endoftext|>"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# The special tokens that each class takes where its files name none.
_USUAL_TOKENS = {
    CLIP_TOKENIZER: dict.fromkeys(_SPECIAL_TOKENS, _END) | {"bos_token": "<|startoftext|>"},
    QWEN_TOKENIZER: {"eos_token": _END, "pad_token": _END},
    T5_TOKENIZER: {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"},
}
_END_OF_WORD = "</w>"


def _content(token: str | Config) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(content: str) -> Config:
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "special"), False)
    return {"content": content, "normalized": True, **flags}


@dataclass
class Tokenizer:
    """`added` has, by id, the tokens that are matched whole: textual inversions and special ones.

    CLIP's and Qwen's have `merges`. T5's has `pieces` instead: its tokenizer.json, without the added tokens.
    """

    config: Config
    special: Config
    vocabulary: dict[str, int]
    merges: bytes
    added: dict[int, Config] = field(default_factory=dict)
    pieces: Config | None = None
    # The source's spiece.model, for the loaders that read nothing else.
    sentencepiece: bytes | None = None

    @property
    def extra(self) -> dict[str, int]:
        """The tokens that were added after the vocabulary was made."""
        added = {token["content"]: number for number, token in sorted(self.added.items())}
        return {content: number for content, number in added.items() if content not in self.vocabulary}

    @property
    def size(self) -> int:
        return 1 + max([*self.vocabulary.values(), *self.added])

    def add(self, content: str) -> None:
        self.added[self.size] = _added_token(content)

    def files(self) -> dict[str, bytes]:
        """The files that every version of transformers reads. Version 5 saves only two of them."""
        config, files = dict(self.config), {}
        if self.extra or "added_tokens_decoder" in config:
            # With this field, transformers no longer reads the special tokens from their own file.
            config["added_tokens_decoder"] = {
                str(number): self.added[number] for number in sorted(self.added)
            }
            config |= {name: _content(self.special[name]) for name in _SPECIAL_TOKENS if name in self.special}
        if self.extra:
            files[_ADDED] = encode(self.extra)
        files |= {_CONFIG: encode(config), _SPECIAL: encode(self.special)}
        if self.pieces is None:
            return files | {_VOCABULARY: _compact(self.vocabulary), _MERGES: self.merges}
        added = [{"id": at} | _with_flags(self.added[at]) for at in sorted(self.added)]
        files[_WHOLE] = _compact(self.pieces | {"added_tokens": added})
        return files | ({t5_pieces.MODEL: self.sentencepiece} if self.sentencepiece else {})


def _compact(document: Config) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _with_flags(token: Config) -> Config:
    """An added token with just the fields that tokenizer.json requires."""
    return {name: token.get(name, usual) for name, usual in _added_token(token["content"]).items()}


def original_files(folder: Place, tokenizer: Tokenizer) -> dict[str, bytes]:
    """The source's own files, for transformers to load as the checks' reference."""
    vocabulary = [_WHOLE] if (folder / _WHOLE).is_file() else [_VOCABULARY, _MERGES]
    files = {}
    if tokenizer.pieces and _WHOLE not in vocabulary:
        # transformers reads spiece.model only with a further package.
        files[_WHOLE] = tokenizer.files()[_WHOLE]
    for name in (_CONFIG, _SPECIAL, _ADDED, chat_template.FILE, *vocabulary):
        if not (file := folder / name).is_file():
            continue
        if name in (_MERGES, chat_template.FILE):
            files[name] = read_text(file)
        else:
            document = file.read_json()
            files[name] = json.dumps(
                _without_nulls(document) if name in (_CONFIG, _SPECIAL) else document
            ).encode()
    return files


def read_tokenizer(folder: Place, class_name: str) -> Tokenizer:
    config: Config = _read_checked(folder / _CONFIG) | {"tokenizer_class": class_name.removesuffix("Fast")}
    template = config.pop("chat_template", None)
    if class_name == QWEN_TOKENIZER:
        config["chat_template"] = chat_template.read_chat_template(folder, template)
    if class_name == T5_TOKENIZER:
        # It adds the space anyway. With this field, transformers 4 passes over tokenizer.json.
        config.pop("add_prefix_space", None)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    special = {name: config[name] for name in _SPECIAL_TOKENS if name in config}
    added = {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    if (folder / _SPECIAL).is_file():
        stated = _read_checked(folder / _SPECIAL)
        newer = special if "added_tokens_decoder" in config else {}
        special = stated | {
            name: token for name, token in newer.items() if _content(token) != _content(stated.get(name, ""))
        }
    if (folder / _ADDED).is_file():
        added = {
            number: _added_token(content) for content, number in _numbered(folder / _ADDED).items()
        } | added
    tokenizer, holder = Tokenizer(config, special, {}, b"", added), folder / _WHOLE
    if class_name == T5_TOKENIZER:
        tokenizer.pieces, whole_added = t5_pieces.read_pieces(holder, config.get("extra_ids", 100))
        tokenizer.vocabulary = t5_pieces.vocabulary_of(tokenizer.pieces)
        if (folder / t5_pieces.MODEL).is_file():
            tokenizer.sentencepiece = (folder / t5_pieces.MODEL).read_bytes()
    elif holder.is_file():
        tokenizer.vocabulary, tokenizer.merges, whole_added = _split(holder, class_name)
    else:
        holder, whole_added = folder / _MERGES, {}
        tokenizer.vocabulary, tokenizer.merges = _numbered(folder / _VOCABULARY), read_text(holder)
    added |= whole_added
    vocabulary = tokenizer.vocabulary
    for name, default in _USUAL_TOKENS[class_name].items():
        token = _content(special.get(name) or config.get(name) or default)
        if token not in vocabulary and token not in tokenizer.extra:
            named = _SPECIAL if name in special and (folder / _SPECIAL).is_file() else _CONFIG
            raise SourceError(f"{folder / named} has a wrong {name}: {token!r:.60} is not in the vocabulary.")
    spelled = {number: token for token, number in vocabulary.items()}
    for number, entry in added.items():
        if number in spelled and entry["content"] not in vocabulary:
            raise SourceError(
                f"{folder / _CONFIG} has a wrong added_tokens_decoder: {number} is already "
                f"{spelled[number]!r:.60}."
            )
    if tokenizer.pieces is None:
        _require_whole_merges(tokenizer, holder, class_name)
    return tokenizer


def _without_nulls(config: Config) -> Config:
    """A special token that is null takes the usual one."""
    return {key: value for key, value in config.items() if value is not None or key not in _SPECIAL_TOKENS}


def _read_checked(file: Place) -> Config:
    config = _without_nulls(read_config(file))
    require_valid(TokenizerFields, config, str(file))
    return config


def _are_ids(tokens: dict[str, Any]) -> bool:
    numbers = tokens.values()
    return all(type(number) is int and number >= 0 for number in numbers) and len(set(numbers)) == len(tokens)


def _numbered(file: Place) -> dict[str, int]:
    tokens = file.read_json()
    if not _are_ids(tokens):
        raise SourceError(f"{file} is damaged: it must give each token a number of its own.")
    return tokens


def _split(file: Place, class_name: str) -> tuple[dict[str, int], bytes, dict[int, Config]]:
    document = file.read_json()
    try:
        pairs = (pair if isinstance(pair, str) else " ".join(pair) for pair in document["model"]["merges"])
        merges = "\n".join(["#version: 0.2", *pairs, ""]).encode()
        added = {int(token.pop("id")): token for token in document.get("added_tokens", ())}
        vocabulary = dict(document["model"]["vocab"])
        if _are_ids(vocabulary) and all(isinstance(token["content"], str) for token in added.values()):
            return vocabulary, merges, added
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise SourceError(f"{file} is not a {'CLIP' if class_name == CLIP_TOKENIZER else 'Qwen'} tokenizer.")


def _require_whole_merges(tokenizer: Tokenizer, file: Place, class_name: str) -> None:
    """With merges missing a tokenizer still loads, and spells words in pieces that the model never saw."""
    vocabulary, made = tokenizer.vocabulary, set()
    for number, line in enumerate(tokenizer.merges.decode(errors="replace").rstrip("\n").split("\n"), 1):
        pair = line.split(" ")
        if len(pair) == 2 and all(token in vocabulary for token in (*pair, "".join(pair))):
            made.add("".join(pair))
        elif line and not (number == 1 and line.startswith("#version")):
            raise SourceError(
                f"{file} is damaged: its merge {line!r:.60} does not fit the vocabulary. Copy or download "
                "it again."
            )
    # Special tokens come after all that merges make.
    specials = (vocabulary[token] for token in _USUAL_TOKENS[class_name].values() if token in vocabulary)
    last = min(specials, default=len(vocabulary) if class_name == QWEN_TOKENIZER else 0)
    words = (token for token, number in vocabulary.items() if number < last)
    if lost := [token for token in words if len(token.removesuffix(_END_OF_WORD)) > 1 and token not in made]:
        raise SourceError(
            f"{file} is incomplete: no merge makes {len(lost):,} of the vocabulary's tokens, such as "
            f"{lost[0]!r:.60}. Copy or download it again."
        )
