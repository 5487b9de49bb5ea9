"""Finds the stretches of zeros that an unfinished download leaves in a file of the right size."""

import re

import numpy as np

from publisher.arrays import Array

# Trained weights that round to zero keep their signs, so their bytes are never zero for this long.
_BLOCK = 4096
# Tools that raise a LoRA's rank fill the new rows with zeros.
_PADDED = re.compile(r"lora[._](down|A)\b")


def has_hole(name: str, array: Array, *, may_be_zero: bool) -> bool:
    """Whether a weight is all zeros, unless it `may_be_zero`, or has two blocks of zero bytes in a row.

    Biases may be zero. So may a few whole rows, which are pruned channels or unused tokens.
    """
    if array.size < 2 or (array.ndim < 2 and not name.endswith("weight")):
        return False
    data = array.reshape(-1).view(np.uint8)
    # One number from each block rules out almost every tensor.
    is_zero = array.reshape(-1).view(f"u{array.itemsize}")[:: _BLOCK // array.itemsize] == 0
    if not is_zero[0] and not (is_zero[1:] & is_zero[:-1]).any():
        return False
    if not data.any():
        return not may_be_zero
    rows = data.reshape(len(array), -1)
    kept = np.asarray(rows.any(axis=1))
    may_lack_rows = kept.mean() > 0.9 or _PADDED.search(name)
    data = rows[kept].reshape(-1) if may_lack_rows and _ends_cleanly(rows, kept) else data
    blank = ~np.asarray(data[: len(data) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).any(axis=1))
    return bool((blank[1:] & blank[:-1]).any())


def _ends_cleanly(rows: Array, kept: Array) -> bool:
    """Whether the zeros stop where their rows do. A hole takes no notice of rows."""
    before, after = rows[:-1][kept[:-1] & ~kept[1:]], rows[1:][kept[1:] & ~kept[:-1]]
    return bool(before[:, -16:].any(axis=1).all() and after[:, :16].any(axis=1).all())
