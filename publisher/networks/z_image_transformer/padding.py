"""Turns captions of different lengths into the arrays that Z-Image's graph takes, as optimum-intel does."""

from collections.abc import Sequence

import numpy as np

from publisher.arrays import Array, Arrays

# The model fills up its captions and its pictures with a learnt token, to a multiple of this.
_MULTIPLE = 32


def rounded_up(tokens: int) -> int:
    return tokens + -tokens % _MULTIPLE


def padded_inputs(captions: Sequence[Array], height: int, width: int, length: int | None = None) -> Arrays:
    """`height` and `width` are in latents. `length` is that of the arrays, by default the least that will do.

    The mask marks the places that hold no word. Of those, the ones at position 0 are not attended to.
    """
    length = length or max(rounded_up(len(caption)) for caption in captions)
    grid = np.indices((1, height // 2, width // 2)).reshape(3, -1).T
    states = np.zeros((len(captions), length, captions[0].shape[-1]), np.float32)
    mask = np.full(states.shape[:2], np.finfo(np.float32).min)
    text_ids = np.zeros((len(captions), length, 3), np.int32)
    picture_ids = np.zeros((len(captions), rounded_up(len(grid)), 3), np.int32)
    for row, caption in enumerate(captions):
        filled = rounded_up(len(caption))
        states[row, : len(caption)], mask[row, : len(caption)] = caption, 0
        text_ids[row, :filled, 0] = range(1, filled + 1)
        picture_ids[row, : len(grid)] = np.add(grid, (filled + 1, 0, 0))
    return {
        "encoder_hidden_states": states,
        "encoder_attention_mask": mask,
        "txt_ids": text_ids,
        "img_ids": picture_ids,
    }
