"""Chooses the bits of each layer whose weights are stored in blocks. It runs no network."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from publisher.checkpoint import StoredTensor
from publisher.errors import BuildError
from publisher.graph.passes.block_conversion import BlockLayer
from publisher.precisions import WEIGHT_FORMATS
from publisher.targets.block_forms import BLOCK_FORMS, BlockForm
from publisher.template import BlockGrid, Frozen, GraphSpec, names_module
from publisher.units import format_list
from publisher.weights.block_grid import dequantized, round_to_blocks
from publisher.weights.writer import WORKERS

WIDE_BITS = 8
# The name of a layer in one of a network's repeated blocks. The others embed its inputs and form its output.
_REPEATED = re.compile(r"\.\d+\.")
# A layer that should be floats has 8 bits all the same if it has more values than this.
_MOST_IN_FLOATS = 2**24
# The same for a table. In 8 bits, flan-t5-base's erred more than all its linear layers together. T5-XXL's
# stays below this, and Qwen3's, which would take 1.6 GB, does not.
_LARGEST_TABLE_IN_FLOATS = 2**28
# Of all values, the share that comes first and gets 8 bits, and the most that gets them by its own error.
# Rounded a sixth at a time, the first third of flan-t5-base's layers gave two thirds of the squared error.
_WIDE_SHARE, _WIDE_SHARE_OF_TEXT_ENCODER = 1 / 8, 1 / 4
# A layer of this many values or fewer that conditions a block costs too little to be worth the risk.
_SMALL_CONDITIONING = 2**22
# Normally distributed weights err by 0.10 in blocks of 128, and flan-t5-base's layers by up to 0.115.
ERROR_LIMIT = 0.14
_SAMPLED_RUNS, _RUN_ROWS = 4, 16


class LayerErrors(Frozen):
    """What `rounding_error` gives for each tensor."""

    errors: dict[str, float]


def rounding_error(tensor: StoredTensor, form: BlockForm) -> float:
    """The relative error of 4 bits in a sample of a matrix's rows, with each input counting the same.

    A few inputs with large weights take the steps that the rest of their blocks need. Their size would hide
    that in the error of the whole matrix.
    """
    (rows, width), size = tensor.shape, form.size_for(tensor.shape[1])
    starts = np.arange(_SAMPLED_RUNS) * rows // _SAMPLED_RUNS
    picked = np.unique((starts[:, None] + np.arange(_RUN_ROWS)) % rows)
    sample = np.asarray((tensor.map or tensor.read)()[picked]).astype(np.float32)
    sample = np.pad(np.nan_to_num(sample, posinf=0, neginf=0), [(0, 0), (0, -width % size)])
    grid = BlockGrid(bits=4, size=size, positive_scales=form.positive_scales)
    difference = dequantized(round_to_blocks(sample, grid), grid).reshape(sample.shape) - sample
    # Row by row, so that no sum's order depends on the CPU.
    errors, sizes = (np.asarray(sum(np.square(each, dtype=np.float64))) for each in (difference, sample))
    ratios = errors[sizes > 0] / sizes[sizes > 0]
    return math.sqrt(math.fsum(ratios.tolist()) / max(len(ratios), 1))


def measure(names: Sequence[str], tensors: Mapping[str, StoredTensor], form: BlockForm) -> LayerErrors:
    with ThreadPoolExecutor(WORKERS) as pool:
        errors = pool.map(lambda name: rounding_error(tensors[name], form), names)
        return LayerErrors(errors=dict(zip(names, errors, strict=True)))


def _values(layers: Iterable[BlockLayer]) -> int:
    return sum(math.prod(layer.matrix.shape) for layer in layers)


def _up_to(layers: Iterable[BlockLayer], values: float) -> Iterator[BlockLayer]:
    """The first of the layers, until they have this many values."""
    for layer in layers:
        if values <= 0:
            return
        values -= _values([layer])
        yield layer


def _listed(layers: Iterable[BlockLayer]) -> str:
    return format_list(list(dict.fromkeys(layer.module for layer in layers)), 6)


def _sensitive(
    layers: list[BlockLayer], share: float, errors_of: Callable[[list[str]], LayerErrors]
) -> dict[str, list[BlockLayer]]:
    """Those of the repeated layers that 4 bits would harm most, by a description for the card."""
    budget = _values(layers) * share
    early = list(_up_to(layers, budget))
    small = [
        each
        for each in layers[len(early) :]
        if each.is_per_picture and _values([each]) <= _SMALL_CONDITIONING
    ]
    rest = [layer for layer in layers[len(early) :] if layer not in small]
    errors = errors_of(sorted({name for layer in rest for name in layer.tensors})).errors
    error = {layer: max(errors[name] for name in layer.tensors) for layer in rest}
    uneven = sorted((layer for layer in rest if error[layer] > ERROR_LIMIT), key=lambda layer: -error[layer])
    uneven = list(_up_to(uneven, budget))
    return {
        f"the first {len(early)} layers, up to {_listed(early[-1:])}, whose errors all others inherit": early,
        f"the small layers that condition each block ({_listed(small)})": small,
        f"layers whose own weights were measured to round badly ({_listed(uneven)})": uneven,
    }


def choose_bits(
    spec: GraphSpec, layers: list[BlockLayer], errors_of: Callable[[list[str]], LayerErrors]
) -> tuple[dict[str, int], list[str]]:
    """The spec's `block_bits`, and sentences on them for the card. `errors_of` measures tensors."""
    assert spec.weights is not None
    form, usual = BLOCK_FORMS[spec.target], WEIGHT_FORMATS[spec.weights].bits
    free = [layer for layer in layers if not any(names_module(each, layer.module) for each in spec.keep_fp32)]
    repeated = [layer for layer in free if _REPEATED.search(layer.module) and not layer.is_table]
    outer = [layer for layer in free if not _REPEATED.search(layer.module) or layer.is_table]
    large = [
        layer
        for layer in outer
        if _values([layer]) > (_LARGEST_TABLE_IN_FLOATS if layer.is_table else _MOST_IN_FLOATS)
    ]
    share = _WIDE_SHARE_OF_TEXT_ENCODER if spec.role == "text_encoder" else _WIDE_SHARE
    wide = _sensitive(repeated, share, errors_of) if usual < WIDE_BITS and repeated else {}
    products = [layer for layer in large if not layer.is_table]
    wide[f"large layers outside the repeated blocks ({_listed(products)})"] = products
    bits = {name: usual for layer in repeated for name in layer.tensors}
    bits |= {
        name: WIDE_BITS for group in (large, *wide.values()) for layer in group for name in layer.tensors
    }
    # Tables need no operator of the target's.
    left = [
        layer
        for layer in layers
        if not (layer.is_table or all(bits.get(name) in form.bits for name in layer.tensors))
    ]
    for name in (name for layer in left for name in layer.tensors):
        bits.pop(name, None)
    if not bits:
        raise BuildError(
            f"{spec.component} has no linear layers to store in blocks. Leave it out of `weights`."
        )
    counts = {each: _values(x for x in layers if bits.get(x.tensors[0]) == each) for each in (4, WIDE_BITS)}
    shares = [f"{count / _values(layers):.0%} in {each} bits" for each, count in counts.items() if count]
    sentences = [f"Its linear layers and tables are stored in blocks: {' and '.join(shares)}."]
    if usual < WIDE_BITS:
        width = "8 bits" if WIDE_BITS in form.bits else "floats"
        sentences += [f"Kept in {width}: {what}." for what, group in wide.items() if group]
        if tables := [layer for layer in large if layer.is_table]:
            sentences.append(f"Kept in 8 bits: the large tables ({_listed(tables)}).")
    if small := [layer for layer in outer if layer not in large]:
        sentences.append(f"Kept in floats: layers outside the repeated blocks ({_listed(small)}).")
    return dict(sorted(bits.items())), sentences
