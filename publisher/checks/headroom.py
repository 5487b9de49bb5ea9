"""Whether fp16 has range enough for a graph, at every size of picture that the graph takes.

Activations grow with the picture. A group norm divides by the deviation over the whole picture, so a lone
spike comes out larger the more pixels surround it: at most by the square root of their number.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from publisher.arrays import Arrays
from publisher.errors import CheckError

FP16_MAX = 65504.0
# Other prompts and pictures will peak higher than the cases do.
ACTIVATION_LIMIT = FP16_MAX / 4
# A projection is for the largest size, and errs on the high side, so it needs less to spare.
PROJECTED_LIMIT = FP16_MAX / 2
# The side of the largest pictures that range is judged for: four times SD1's own, and twice SDXL's.
LARGEST_SIDE = 2048
# Growth is measured between areas that are at least this far apart.
_LEAST_RATIO = 8

# Each module's largest value.
Peaks = Mapping[str, float]


class ShortOfHeadroom(CheckError):
    """`modules` are those whose fp16 activations pass the limit, and `reach` says by how much."""

    def __init__(self, name: str, peak: float, modules: Sequence[str], side: int | None = None) -> None:
        reach = f"would reach {peak:,.0f} at {side}x{side}" if side else f"reached {peak:,.0f}"
        super().__init__(
            f"{name}: activations {reach}, first in {modules[0] or 'the network itself'}. "
            f"fp16 ends at {FP16_MAX:,.0f} and is safe up to "
            f"{PROJECTED_LIMIT if side else ACTIVATION_LIMIT:,.0f}; "
            "pictures would come out black. Build this component in fp32."
        )
        self.reach, self.modules = reach, tuple(modules)


@dataclass(frozen=True)
class FreeSize:
    """Of a graph that takes any size.

    `scale` is the pixels to one position of its first input, along a side.
    """

    scale: int
    larger_inputs: Callable[[], Arrays]

    def area(self, inputs: Arrays) -> int:
        return math.prod(next(iter(inputs.values())).shape[2:]) * self.scale**2


def _highest(runs: Sequence[Peaks]) -> dict[str, float]:
    return {module: max(run[module] for run in runs) for module in runs[0]}


def require_measured_headroom(name: str, runs: Sequence[Peaks]) -> float | None:
    """The highest activation of the runs, or None if none is in fp16."""
    peaks = _highest(runs)
    if over := [module for module, peak in peaks.items() if peak > ACTIVATION_LIMIT]:
        raise ShortOfHeadroom(name, max(peaks.values()), over)
    return max(peaks.values(), default=None)


def require_projected_headroom(
    name: str, runs: Sequence[tuple[Arrays, Peaks]], size: FreeSize, measure: Callable[[Arrays], Peaks]
) -> float:
    """The highest activation to expect at LARGEST_SIDE.

    Most graphs fit even if all their activations grow as fast as they can. Any other is measured on a larger
    picture too, and each module's own growth is carried on from there.
    """
    by_area = sorted(((size.area(inputs), peaks) for inputs, peaks in runs), key=lambda run: run[0])
    area = max(area for area, _ in by_area if area < _LEAST_RATIO * by_area[0][0])
    small = _highest([peaks for each, peaks in by_area if each <= area])
    projected = {module: peak * LARGEST_SIDE / math.sqrt(area) for module, peak in small.items()}
    larger_area, large = by_area[-1]
    if max(projected.values()) > PROJECTED_LIMIT or larger_area > area:
        if larger_area == area:
            inputs = size.larger_inputs()
            larger_area, large = size.area(inputs), measure(inputs)
            require_measured_headroom(name, [large])
        for module, peak in small.items():
            ratio = max(large[module] / peak, 1) if peak else 1
            # Attention scores are products of two activations, and can grow with the area itself.
            exponent = min(math.log(ratio) / math.log(larger_area / area), 1)
            projected[module] = max(peak, large[module]) * max(LARGEST_SIDE**2 / larger_area, 1) ** exponent
    if over := [module for module, peak in projected.items() if peak > PROJECTED_LIMIT]:
        raise ShortOfHeadroom(name, max(projected.values()), over, LARGEST_SIDE)
    return max(projected.values())
