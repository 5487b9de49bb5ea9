"""What describes an execution provider."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

OPSETS = range(14, 22)
# In a target's `engine_options`, this stands for the folder.
ENGINE_FOLDER = "FOLDER"
# Under a target's `largest_scores`, a variant with no fixed size is made for one picture of up to this side.
LARGEST_FREE_SIDE = 1024
# The first onnxruntime to load an opset, where that is later than the oldest one that we support.
_FIRST_WITH_OPSET = {19: "1.15", 20: "1.17", 21: "1.18"}


def newest(versions: Iterable[str]) -> str:
    return max(versions, key=lambda version: tuple(map(int, version.split("."))))


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    provider: str
    package: str
    opsets: range = OPSETS
    default_opset: int = 17
    precisions: tuple[str, ...] = ("fp32", "fp16")
    first_onnxruntime: str = "1.14"
    # Where the provider took up an opset later than onnxruntime itself did.
    first_with_opset: Mapping[int, str] = field(default_factory=dict)
    # The releases of onnxruntime in which the provider cannot load a graph with fixed shapes.
    fails_fixed_shapes_in: Collection[str] = ()
    provider_options: Mapping[str, str] = field(default_factory=dict)
    # Provider options under which fp32 is computed in full, for checking an fp32 graph.
    exact_options: Mapping[str, str] = field(default_factory=dict)
    session_options: Mapping[str, object] = field(default_factory=dict)
    # A whole onnxruntime that has the provider built in, where `package` is now a plugin.
    older_package: str | None = None
    # For a provider that compiles a graph: the options that keep the result, in ENGINE_FOLDER.
    engine_options: Mapping[str, str] = field(default_factory=dict)
    # In bytes, where the runtime has a limit: of a file of weights, and of the scores of one attention.
    largest_file: int | None = None
    largest_scores: int | None = None
    # The npm package that runs it, with its name for the provider.
    javascript: tuple[str, str] | None = None

    # The com.microsoft operators that our graphs use here, each with the first onnxruntime that has it.
    # PackedAttention, CausalAttention, AttentionBias and BiasForAllHeads are forms of MultiHeadAttention.
    fused: Mapping[str, str] = field(default_factory=dict)
    # A lower opset is chosen for a runtime too old to have the fused operators.
    first_fused_opset: int = OPSETS[0]
    # The last dimensions that a kernel takes, where it does not take all.
    widths: Mapping[str, Collection[int]] = field(default_factory=dict)
    # Attention head sizes that an fp16 kernel gets wrong.
    faulty_heads: Collection[int] = ()
    merges_projections: bool = False
    # Whether int8 layers are onnxruntime's integer operators. Otherwise they are float ones between a
    # QuantizeLinear and a DequantizeLinear, which the runtime fuses.
    has_int8_operators: bool = False
    # Whether arithmetic costs more than moving data, so that upsampling should multiply first.
    enlarges_last: bool = False
    # Whether a size may depend on the inputs' numbers at no cost, as it does in `GuidanceSharingPass`.
    shares_guided_attention: bool = False
    # onnxruntime gives values of one declared shape one buffer, which it holds from the first to the last.
    declares_image_shapes: bool = True
    # Whether the fp16 kernels of norms are known to compute in fp32.
    fp32_inside_norms: bool = False
    # The norms whose fp16 kernels are known to keep their variance in fp16.
    fp16_variances: Collection[str] = ()
    # Whether its fp16 matrix products may add up in fp16.
    fp16_sums: bool = False

    # For other people's graphs: further com.microsoft operators that it has; None where nobody lists them.
    other_fused: Collection[str] | None = ()
    # Standard operators without a kernel, each from the opset given.
    missing_operators: Mapping[str, int] = field(default_factory=dict)
    missing_types: Collection[str] = ()
    newest_opset: int | None = None
    max_rank: int | None = None
    prefers_fixed_shapes: bool = False
    # False where the target is no onnxruntime provider in particular, so no CPU provider takes what it lacks.
    falls_back: bool = True

    @property
    def is_plugin(self) -> bool:
        """Whether `package` is installed beside onnxruntime, and not in place of it."""
        return self.package.startswith("onnxruntime-ep-")

    @property
    def is_for_browsers(self) -> bool:
        return self.javascript is not None and self.javascript[0] == "onnxruntime-web"

    def options_for_engines(self, folder: Path) -> dict[str, str]:
        """`engine_options`, with the folder as an option's whole value or as a string in its JSON."""
        quoted, path = json.dumps(ENGINE_FOLDER), str(folder)
        return {
            name: path if value == ENGINE_FOLDER else value.replace(quoted, json.dumps(path))
            for name, value in self.engine_options.items()
        }

    def fused_at(self, opset: int) -> Collection[str]:
        return self.fused if opset >= self.first_fused_opset else ()

    def weights_layout(self, role: str | None, opset: int) -> tuple[object, ...]:
        """Equal for the targets and opsets whose graphs with this role have the same weights file."""
        if role in ("text_encoder", "safety_checker"):
            return ()
        fused = set(self.fused_at(opset))
        layout = (
            self.enlarges_last and role not in ("encoder", "control"),
            "NhwcConv" in fused,
            "SkipGroupNorm" in fused,
        )
        return (
            layout if role in ("encoder", "decoder") else (*layout, self.merges_projections and bool(fused))
        )

    def takes_width(self, operator: str, width: object) -> bool:
        return operator not in self.widths or width in self.widths[operator]

    def minimum_onnxruntime(self, opset: int, fused: Iterable[str]) -> str:
        for_opset = (each[opset] for each in (_FIRST_WITH_OPSET, self.first_with_opset) if opset in each)
        return newest([self.first_onnxruntime, *for_opset, *(self.fused[name] for name in fused)])
