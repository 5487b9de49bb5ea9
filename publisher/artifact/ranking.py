"""The order in which variants are recommended, by `pull` and on the front page."""

from publisher.artifact.manifest import VariantRecord
from publisher.artifact.summary import Summary, weights_of
from publisher.precisions import narrowest
from publisher.targets.providers import TARGETS

# A CPU computes fp16 graphs in fp32 anyway, and int8 changes the picture, so it is never the first choice.
_CPU_PRECISIONS = ("fp32", "fp16", "int8")
_DEVICE_PRECISIONS = ("fp16", "bf16", "fp32", "int8")


def runs_on_any_cpu(variant: VariantRecord) -> bool:
    return variant.target in TARGETS and TARGETS[variant.target].provider == TARGETS["cpu"].provider


def rank(summary: Summary) -> tuple[int, ...]:
    """A variant that leaves components out comes last. Lacking the safety checker only breaks a tie."""
    own = summary.variant.further_settings
    return "components" in own, *_rank_of_graphs(summary), "safety_checker" in own


def _rank_of_graphs(summary: Summary) -> tuple[int, ...]:
    """Rank ONNX before IR, a device before the CPU, any size before a fixed one, then wide weights."""
    variant, stored = summary.variant, narrowest(weights_of(summary.variant))
    # Like int8, weights in blocks change the picture.
    is_rounded, bits = bool(stored) or variant.precision == "int8", stored.bits if stored else 8
    if variant.format == "openvino":
        return (
            1,
            variant.size is not None,
            is_rounded,
            -bits,
            _place_in(_DEVICE_PRECISIONS, variant.precision),
        )
    on_cpu = runs_on_any_cpu(variant)
    return (
        0,
        on_cpu,
        variant.size is not None or variant.batch is not None,
        is_rounded,
        -bits,
        _place_in(_CPU_PRECISIONS if on_cpu else _DEVICE_PRECISIONS, variant.precision),
        _place_in(tuple(TARGETS), variant.target),
        -variant.opset,
    )


def _place_in(preferred: tuple[str, ...], precision: str) -> int:
    return preferred.index(precision) if precision in preferred else len(preferred)
