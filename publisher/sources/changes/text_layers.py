"""Changes to a text encoder's last layers: skipping them, and blanking damaged ones that nothing reads."""

from dataclasses import replace
from functools import partial

import numpy as np

from publisher.cache import key_of
from publisher.checkpoint import Network, StoredTensor
from publisher.errors import SourceError
from publisher.families.family import Architecture
from publisher.networks.clip_text.tensor_names import without_layers
from publisher.networks.kinds import settings_of
from publisher.sources.formats.tensors import DamagedTensorError

# As root mean squares. Those of CLIP's matrices are near 0.02, and those of its norms and biases near 1.
_LARGEST_SOUND_SPREAD = {1: 10, 2: 0.5}
_LARGEST_SOUND_WEIGHT = 100
_FIRST_LAYER = "text_model.encoder.layers.0."


def with_clip_skip(
    networks: dict[str, Network], clip_skip: int, architecture: Architecture
) -> dict[str, Network]:
    """The networks without the text encoder's last layers. 1 is CLIP's last; SD2 and SDXL start at 2."""
    dropped, name = clip_skip - architecture.clip_skip, architecture.pipelines.prompt_encoder.name
    if dropped > 0 and architecture.pipelines.reads_hidden_states:
        raise SourceError(
            f"SDXL cannot have clip_skip {clip_skip} built in: its pooled embedding needs every layer. "
            "It uses 2 already. Its text encoders output every layer, so choose another at run time."
        )
    if dropped <= 0 or name not in networks:
        return networks
    encoder = networks[name]
    whole = settings_of(encoder.class_name, encoder.config).num_hidden_layers
    layers = whole - dropped
    if layers < 1:
        raise SourceError(f"clip_skip {clip_skip} leaves no layer; the most is {clip_skip + layers - 1}.")
    shortened = replace(
        encoder,
        config=encoder.config | {"num_hidden_layers": layers},
        tensors=without_layers(encoder.tensors, range(layers, whole)),
        fingerprint=key_of(encoder.fingerprint, layers),
    )
    return networks | {name: shortened}


def _is_sound(tensor: StoredTensor | None, shape: tuple[int, ...]) -> bool:
    if tensor is None or tensor.shape != shape:
        return False
    try:
        sizes = np.abs(tensor.read().astype(np.float32))
    except DamagedTensorError:
        return False
    return bool(
        sizes.max() < _LARGEST_SOUND_WEIGHT
        and np.square(sizes).mean() ** 0.5 < _LARGEST_SOUND_SPREAD.get(len(shape), 1)
    )


def blank_damaged_last_layer(encoder: Network) -> Network | None:
    """SDXL's first text encoder with its last layer and final norm set to zero, or None if they are sound.

    SDXL takes the layer before them. Other loaders count the graph's outputs, so the layer has to stay.
    """
    last = settings_of(encoder.class_name, encoder.config).num_hidden_layers - 1
    shapes = {
        name.replace(".0.", f".{last}.", 1): tensor.shape
        for name, tensor in encoder.tensors.items()
        if name.startswith(_FIRST_LAYER)
    }
    width = settings_of(encoder.class_name, encoder.config).state_width
    shapes |= {f"text_model.final_layer_norm.{part}": (width,) for part in ("weight", "bias")}
    if not last or all(_is_sound(encoder.tensors.get(name), shape) for name, shape in shapes.items()):
        return None
    blanks = {
        name: StoredTensor(shape, partial(np.zeros, shape, np.float32)) for name, shape in shapes.items()
    }
    return replace(
        encoder, tensors={**encoder.tensors, **blanks}, fingerprint=key_of(encoder.fingerprint, "blank")
    )
