"""The precisions, as data: what each computes in, how it stores weights, and what its checks allow."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from publisher.families.components import STEP_ROLES
from publisher.families.slots import Role

# The most that a graph or a pipeline may err when nothing in it is rounded. More than this is a fault.
FAULT_LIMIT = 1e-4
# In dB. A decoder is made narrower unasked only if its pictures stay this near the source's.
LEAST_DECODER_PSNR = 45


@dataclass(frozen=True)
class Precision:
    """`arithmetic` is the precision of its floats: its activations', and its graphs' inputs and outputs
    unless `ports` names another.

    The limits stop a precision from ruining a model. `tolerance` is the most that a graph may err as it
    runs. `least_psnr` is in dB, for the checks' picture. `least_sample_psnr` is for a card's samples, whose
    many steps magnify rounding; unrelated pictures give 10.
    """

    name: str
    spellings: tuple[str, ...]
    arithmetic: str
    bytes_per_parameter: float
    tolerance: float
    least_psnr: float
    least_sample_psnr: float
    # Whether its layers and their ranges are chosen by running the source.
    is_calibrated: bool = False
    # The components that a variant gives it to, if not all. The others have its arithmetic.
    roles: tuple[Role, ...] | None = None
    ports: str | None = None
    # The precision of a network that cannot be built in this one, unless a recipe names that network.
    fallback: str | None = None
    first_onnxruntime: str | None = None


_FP32 = Precision(
    "fp32",
    spellings=("float32", "f32", "float"),
    arithmetic="fp32",
    bytes_per_parameter=4,
    tolerance=FAULT_LIMIT,
    least_psnr=60,
    least_sample_psnr=45,
)
_FP16 = Precision(
    "fp16",
    spellings=("float16", "f16", "half"),
    arithmetic="fp16",
    bytes_per_parameter=2,
    tolerance=2e-2,
    least_psnr=30,
    least_sample_psnr=22,
)
_BF16 = Precision(
    "bf16",
    spellings=("bfloat16",),
    arithmetic="bf16",
    bytes_per_parameter=2,
    # It rounds eight times as coarsely as fp16.
    tolerance=1e-1,
    least_psnr=24,
    least_sample_psnr=15,
    # numpy has no such type.
    ports="fp32",
    fallback="fp16",
    first_onnxruntime="1.24",
)
_INT8 = Precision(
    "int8",
    spellings=("i8",),
    arithmetic="fp32",
    # Its sensitive layers stay in fp32.
    bytes_per_parameter=1.2,
    tolerance=6e-2,
    least_psnr=18,
    least_sample_psnr=15,
    is_calibrated=True,
    # Only these run often enough to gain from it, and a VAE in int8 falls to about 40 dB.
    roles=STEP_ROLES,
)

PRECISIONS = {precision.name: precision for precision in (_FP32, _FP16, _BF16, _INT8)}


@dataclass(frozen=True)
class WeightFormat:
    """A way to store weights in blocks, whatever the arithmetic. A variant's `weights` names one.

    The checks' picture is held to `least_psnr`, against the source with the same rounded weights. Against
    the source itself, a graph may err by `loss_limit` and a card's samples must reach `least_sample_psnr`.
    Those two only stop ruin.
    """

    name: str
    spellings: tuple[str, ...]
    bits: int
    # With the scales, and the layers that stay wider.
    bytes_per_parameter: float
    # Whether a CPU may round a variant's activations to 8 bits, which errs far less than these weights do.
    rounds_activations: bool
    least_psnr: float
    loss_limit: float
    least_sample_psnr: float


_WEIGHTS_INT4 = WeightFormat(
    "int4",
    spellings=("i4", "4bit", "q4"),
    bits=4,
    bytes_per_parameter=0.65,
    rounds_activations=True,
    least_psnr=_INT8.least_psnr,
    loss_limit=0.6,
    least_sample_psnr=11,
)
_WEIGHTS_INT8 = WeightFormat(
    "int8",
    spellings=("i8", "8bit", "q8"),
    bits=8,
    bytes_per_parameter=1.12,
    rounds_activations=False,
    least_psnr=_FP16.least_psnr,
    loss_limit=0.15,
    least_sample_psnr=_INT8.least_sample_psnr,
)

# The narrowest first.
WEIGHT_FORMATS = {each.name: each for each in (_WEIGHTS_INT4, _WEIGHTS_INT8)}
# The word of a recipe for weights that are not in blocks.
FLOAT_WEIGHTS = "float"


def narrowest(weights: Iterable[str | None]) -> WeightFormat | None:
    """Of the named formats, the one with the fewest bits. None if all are floats."""
    names = set(weights)
    return next((each for name, each in WEIGHT_FORMATS.items() if name in names), None)


def picture_limits(precision: Precision, weights: Iterable[str | None]) -> Precision:
    """The precision, with the limits for pictures by components whose weights have these formats."""
    if (stored := narrowest(weights)) is None:
        return precision
    return replace(
        precision,
        name=f"{precision.name} with {stored.name} weights",
        least_psnr=min(precision.least_psnr, stored.least_psnr),
        least_sample_psnr=min(precision.least_sample_psnr, stored.least_sample_psnr),
    )


def coarsest(names: Iterable[str]) -> Precision:
    """Of the named precisions, the one that errs most."""
    return max((PRECISIONS[name] for name in names), key=lambda precision: precision.tolerance)
