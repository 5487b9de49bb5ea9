"""How each target takes weights that are stored in blocks. A target that is not listed takes none."""

from dataclasses import dataclass, field
from typing import Literal

# MatMulNBits' `accuracy_level` for activations in 8 bits.
INT8_ACCURACY = 4


@dataclass(frozen=True)
class BlockForm:
    """`operator` reads the codes. `bits` has the widths that it takes, each with the first onnxruntime.

    A matrix gets the first of `sizes` that divides its rows, or else the last, with its rows padded.
    """

    operator: Literal["MatMulNBits", "DequantizeLinear"] = "MatMulNBits"
    bits: dict[int, str] = field(default_factory=lambda: {4: "1.17", 8: "1.22"})
    sizes: tuple[int, ...] = (32,)
    precisions: tuple[str, ...] = ("fp32", "fp16")
    first_opset: int = 0
    positive_scales: bool = False
    # Whether a product can round its activations to 8 bits, which is faster.
    can_round_activations: bool = False
    # Whether its runtime does so unasked.
    always_rounds_activations: bool = False

    def size_for(self, row_length: int) -> int:
        return next((size for size in self.sizes if row_length % size == 0), self.sizes[-1])


_TENSORRT = BlockForm("DequantizeLinear", {4: "1.20"}, sizes=(64,), first_opset=21, positive_scales=True)

BLOCK_FORMS = {
    # Its integer kernel is half as fast again with blocks of 128 as with 32. ARM has 8 bits from 1.23.
    "cpu": BlockForm(bits={4: "1.17", 8: "1.23"}, sizes=(128, 64, 32), can_round_activations=True),
    "cuda": BlockForm(precisions=("fp32", "fp16", "bf16")),
    "directml": BlockForm(bits={4: "1.18", 8: "1.22"}),
    "tensorrt": _TENSORRT,
    "tensorrt-rtx": _TENSORRT,
    "migraphx": BlockForm(bits={4: "1.23"}),
    "openvino": BlockForm(sizes=(128, 64, 32), can_round_activations=True, always_rounds_activations=True),
    "webgpu": BlockForm(),
    "generic": BlockForm(
        "DequantizeLinear", {4: "1.20", 8: "1.20"}, first_opset=21, always_rounds_activations=True
    ),
}
