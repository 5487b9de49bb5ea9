"""Builds textual inversions into tokenizers and text encoders, as diffusers' `load_textual_inversion` does.

The second vector of `zork` is the token `zork_1`, and so on. Pipelines put those after `zork` in a prompt.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from publisher.arrays import Array
from publisher.cache import key_of
from publisher.checkpoint import Network, StoredTensor
from publisher.errors import SourceError
from publisher.families.components import TOKENIZER_OF
from publisher.families.slots import CLIP_TOKENIZER
from publisher.recipe.names import token_problem
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.embedding_file import TextualInversion
from publisher.sources.formats.tokenizer_files import Tokenizer

_TABLE = "text_model.embeddings.token_embedding.weight"


def tokens_in(blueprint: Blueprint) -> tuple[str, ...]:
    """The word of each textual inversion, without those of its further vectors."""
    clips = (
        each for each in blueprint.tokenizers.values() if each.config["tokenizer_class"] == CLIP_TOKENIZER
    )
    extra = dict.fromkeys(token for tokenizer in clips for token in tokenizer.extra)
    return tuple(
        token for token in extra if not ((match := re.fullmatch(r"(.+)_\d+", token)) and match[1] in extra)
    )


def _is_taken(token: str, tokenizer: Tokenizer) -> bool:
    word = token.lower()
    return (
        word in tokenizer.vocabulary
        or f"{word}</w>" in tokenizer.vocabulary
        or word in map(str.lower, tokenizer.extra)
    )


def under_a_free_token(embedding: TextualInversion, blueprint: Blueprint) -> TextualInversion:
    """A recipe cannot rename what a LoRA bundles, so an embedding that is named as a word gets brackets."""
    if not any(_is_taken(embedding.token, tokenizer) for tokenizer in blueprint.tokenizers.values()):
        return embedding
    blueprint.notes.append(
        f"The embedding {embedding.token} is named as a word, so its token is <{embedding.token}>."
    )
    return replace(embedding, token=f"<{embedding.token}>")


def _have_same_vectors(one: TextualInversion, other: TextualInversion) -> bool:
    return all(any(np.array_equal(new.read(), old.read()) for old in one.vectors) for new in other.vectors)


def _require_own_vectors(embeddings: Sequence[TextualInversion], tokenizer: Tokenizer) -> None:
    """The token `style_1` would be read as the second vector of `style`."""
    words = {*tokenizer.extra, *(each.token for each in embeddings)}
    for embedding in embeddings:
        numbered = re.fullmatch(r"(.+)_\d+", embedding.token)
        if (
            numbered and numbered[1] in words
        ) or f"{embedding.token}_{embedding.vectors[0].shape[0]}" in tokenizer.extra:
            raise SourceError(
                f"The token {embedding.token} of {embedding.label} differs from another only by a number, "
                "as the further vectors of one embedding do. Give it another in `token`."
            )


def _by_token(embeddings: Sequence[TextualInversion]) -> list[TextualInversion]:
    """diffusers saves an embedding for SDXL as two files, one for each text encoder."""
    joined: dict[str, TextualInversion] = {}
    for embedding in embeddings:
        if problem := token_problem(embedding.token):
            raise SourceError(f"The token of {embedding.label} is not usable: {problem}. Set `token`.")
        # Prompts are read in lower case.
        earlier = joined.setdefault(embedding.token.lower(), embedding)
        if earlier is embedding or _have_same_vectors(earlier, embedding):
            continue
        if {each.shape[1] for each in earlier.vectors} & {each.shape[1] for each in embedding.vectors}:
            raise SourceError(
                f"{earlier.label} and {embedding.label} both have the token {embedding.token}. Give one "
                "another in `token`, or remove one."
            )
        joined[embedding.token.lower()] = replace(
            earlier,
            vectors=earlier.vectors + embedding.vectors,
            fingerprint=earlier.fingerprint + embedding.fingerprint,
        )
    return list(joined.values())


def _vectors_for(embedding: TextualInversion, encoder: str, width: int) -> StoredTensor:
    fitting = [each for each in embedding.vectors if each.shape[1] == width]
    if len(fitting) != 1:
        widths = " and ".join(str(each.shape[1]) for each in embedding.vectors)
        raise SourceError(
            f"{embedding.label} does not fit the source: its vectors are {widths} wide, and {encoder} "
            f"needs one set that is {width} wide. It was probably trained for another family."
        )
    if len({each.shape[0] for each in embedding.vectors}) > 1:
        raise SourceError(f"{embedding.label} has another number of vectors for each text encoder.")
    if not np.isfinite(fitting[0].read().astype(np.float32)).all():
        raise SourceError(f"{embedding.label} holds NaN or infinity: its training went wrong.")
    return fitting[0]


def _extended(table: StoredTensor, first: int, added: Sequence[StoredTensor]) -> Array:
    """Rows from `first` on belong to no token: some tables are padded to a round size."""
    return np.concatenate(
        [table.read()[:first], *(each.read() for each in added)], dtype=np.float32, casting="unsafe"
    )


def with_embeddings(
    networks: dict[str, Network], embeddings: Sequence[TextualInversion], blueprint: Blueprint
) -> tuple[dict[str, Network], dict[str, list[str]]]:
    """Also adds the tokens to the blueprint's tokenizers, and gives them for each."""
    joined, networks, added = _by_token(embeddings), dict(networks), dict[str, list[str]]()
    for encoder, name in TOKENIZER_OF.items():
        if encoder not in blueprint.configs:
            continue
        tokenizer, config = blueprint.tokenizers[name], blueprint.configs[encoder]
        vectors = [_vectors_for(each, encoder, config.get("hidden_size", 512)) for each in joined]
        if encoder not in networks:
            continue
        first = tokenizer.size
        _require_own_vectors(joined, tokenizer)
        for embedding, matrix in zip(joined, vectors, strict=True):
            for token in (
                embedding.token,
                *(f"{embedding.token}_{row}" for row in range(1, matrix.shape[0])),
            ):
                if _is_taken(token, tokenizer):
                    raise SourceError(
                        f"The token {token} of {embedding.label} is a word that the tokenizer already has. "
                        f"Give it another in `token`, such as <{embedding.token}>."
                    )
                tokenizer.add(token)
                added.setdefault(name, []).append(token)
        network = networks[encoder]
        table = network.tensors.get(_TABLE)
        if table is None or table.shape != (config.get("vocab_size", 49408), vectors[0].shape[1]):
            continue  # The build names the tensor that does not fit its config.
        extended = StoredTensor((tokenizer.size, table.shape[1]), partial(_extended, table, first, vectors))
        networks[encoder] = replace(
            network,
            config=network.config | {"vocab_size": tokenizer.size},
            tensors={**network.tensors, _TABLE: extended},
            fingerprint=key_of(
                network.fingerprint, first, [(each.token, each.fingerprint) for each in joined]
            ),
        )
    return networks, added
