"""How the modules of a transformer's original code become diffusers' modules.

Single files and most LoRAs use the original names. Each transformer lists them in its `tensor_names.py`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate

from publisher.checkpoint import Tensors
from publisher.networks.kinds import kind_of
from publisher.networks.tensor_views import rows, with_halves_swapped
from publisher.schedulers import Config

# More than any config may describe.
_MOST_BLOCKS = 256


@dataclass(frozen=True)
class Counterpart:
    """The diffusers modules that hold the rows of one original module, in the order of those rows.

    `shares` are their numbers of rows relative to each other, and equal if not given. With `swaps_halves`
    there is one module, which has the second half of the rows before the first.
    """

    modules: tuple[str, ...]
    shares: tuple[int, ...] = ()
    swaps_halves: bool = False

    def row_ranges(self, count: int) -> dict[str, range] | None:
        """Each module's part of `count` rows. None if they cannot be divided so."""
        shares = self.shares or (1,) * len(self.modules)
        unit, rest = divmod(count, sum(shares))
        ends = [unit * end for end in accumulate(shares)]
        ranges = map(range, [0, *ends], ends)
        return None if rest else dict(zip(self.modules, ranges, strict=True))


Counterparts = dict[str, Counterpart]
FINAL_MODULATION = Counterpart(("norm_out.linear",), swaps_halves=True)


def original_modules(class_name: str, config: Config) -> Counterparts:
    """For a transformer, each original module whose name or rows differ in diffusers.

    It may list some that the config lacks, such as the guidance's layers.
    """
    kind = kind_of(class_name)
    names = import_module(f"publisher.networks.{kind.folder}.tensor_names")
    return names.counterparts(kind.settings(config))  # type: ignore[no-any-return]


def listed(names: Mapping[str, str], original: str = "", current: str = "") -> Counterparts:
    """From a table whose values name one module, or several with spaces between. Each side gets a prefix."""
    return {
        original + old: Counterpart(tuple(current + each for each in new.split()))
        for old, new in names.items()
    }


def block_count(names: Iterable[str], *lists: str) -> int:
    """The length of the list of blocks that has one of these names."""
    numbered = re.compile(rf"(?:{'|'.join(lists)})\.(\d{{1,9}})\.")
    numbers = (int(match[1]) for match in map(numbered.match, names) if match)
    return min(max(numbers, default=-1) + 1, _MOST_BLOCKS)


def under_current_names(stored: Tensors, counterparts: Counterparts) -> Tensors:
    """A tensor that has diffusers' name already, or a shape that does not divide, keeps its name."""
    tensors = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        counterpart = counterparts.get(module)
        ranges = counterpart.row_ranges(tensor.shape[0]) if counterpart and tensor.shape else None
        if not counterpart or not ranges:
            tensors[name] = tensor
            continue
        # Black Forest Labs call a norm's weight its scale.
        part = "weight" if part == "scale" else part
        whole = with_halves_swapped(tensor) if counterpart.swaps_halves else tensor
        for current, own in ranges.items():
            tensors[f"{current}.{part}"] = rows(whole, own.start, own.stop) if len(ranges) > 1 else whole
    return tensors
