"""Textual inversions as web UIs, kohya, diffusers and LoRA trainers save them."""

import re
from dataclasses import dataclass

from publisher.checkpoint import StoredTensor, Tensors
from publisher.errors import SourceError
from publisher.networks.tensor_views import reshaped, rows
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations.places import Place

BUNDLE_PREFIX = "bundle_emb."
# The most vectors that fit between the start and the end of a prompt.
MAX_VECTORS = 75

# Names that say what a tensor is. Any other name is the tensor's token.
_PART = r"emb_params|clip_[lg]|string_to_param\..*"
_BUNDLED = re.compile(rf"{re.escape(BUNDLE_PREFIX)}(?P<token>.+?)\.(?:{_PART})")
_BY_ROW = ("text_encoders_0", "text_encoders_1")


@dataclass(frozen=True)
class TextualInversion:
    """`vectors` has a matrix for each text encoder, a row a token. `fingerprint` is its file's."""

    token: str
    vectors: tuple[StoredTensor, ...]
    label: str
    fingerprint: str


def _embedding(place: Place, token: str, tensors: Tensors) -> TextualInversion:
    matrices = []
    for name, tensor in tensors.items():
        shape = (1, *tensor.shape) if len(tensor.shape) == 1 else tensor.shape
        if len(shape) != 2 or not 1 <= shape[0] <= MAX_VECTORS:
            raise SourceError(
                f"{place} holds no textual inversion: {name[:100]} has the shape {list(tensor.shape)}, "
                f"where one has up to {MAX_VECTORS} vectors."
            )
        matrices.append(reshaped(tensor, shape))
    return TextualInversion(token, tuple(matrices), str(place), place.fingerprint())


def read_embeddings(place: Place, token: str | None) -> list[TextualInversion]:
    """`token` takes the place of the file's own."""
    if not place.is_file():
        raise SourceError(
            f"{place} is listed under `embeddings` and is a model's folder. Name the embedding's file."
        )
    contents = read_weights(place)
    tensors = contents.tensors
    if not tensors or any(name.endswith((".weight", ".bias", ".alpha")) for name in tensors):
        raise SourceError(f"{place} is listed under `embeddings` and holds no textual inversion.")
    if output := next((name for name in tensors if re.fullmatch(r"clip_[lg]_out", name)), None):
        raise SourceError(f"{place} changes a text encoder's output ({output}), which a token cannot do.")
    # Pivotal tuning has a token for each row, and calls them <s0>, <s1> and so on.
    if not token and tensors.keys() <= {*_BY_ROW}:
        count = min(tensor.shape[0] if tensor.shape else 0 for tensor in tensors.values())
        return [
            _embedding(
                place, f"<s{row}>", {name: rows(tensor, row, row + 1) for name, tensor in tensors.items()}
            )
            for row in range(min(count, MAX_VECTORS))
        ]
    if all(re.fullmatch(_PART, name) or name in _BY_ROW for name in tensors):
        own = contents.metadata.get("name") or place.path.stem
        return [_embedding(place, token or own, tensors)]
    if token and len(tensors) > 1:
        raise SourceError(
            f"{place} holds {len(tensors)} tokens, so `token` cannot name it. Remove the field."
        )
    return [_embedding(place, token or name, {name: tensor}) for name, tensor in tensors.items()]


def bundled_embeddings(place: Place, tensors: Tensors) -> list[TextualInversion]:
    """Those that a trainer put into a LoRA's file."""
    by_token: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        match = _BUNDLED.fullmatch(name)
        if ".string_to_token." in name:
            continue
        if not match:
            raise SourceError(f"{place} bundles {name[:100]}, which is no textual inversion for CLIP.")
        by_token.setdefault(match["token"], {})[name] = tensor
    return [_embedding(place, token, parts) for token, parts in by_token.items()]
