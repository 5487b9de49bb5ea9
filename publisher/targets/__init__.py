"""The execution providers, as data: one entry of `TARGETS` adds a target."""

from collections.abc import Mapping
from dataclasses import dataclass, field

OPSETS = range(14, 22)


@dataclass(frozen=True)
class Target:
    """What a provider takes, and how a session on it is made.

    `fused` maps each com.microsoft operator or feature that graphs may use to the first onnxruntime
    that has it on this provider. The features are `PackedAttention` and `CausalAttention`.
    """

    name: str
    summary: str
    provider: str
    package: str
    opsets: range = OPSETS
    default_opset: int = 17
    precisions: tuple[str, ...] = ("fp32", "fp16")
    fused: Mapping[str, str] = field(default_factory=dict)
    first_onnxruntime: str = "1.14"
    # Last dimensions that the BiasSplitGelu and BiasAdd kernels take; None where any will do.
    split_gelu_widths: frozenset[int] | None = None
    bias_add_widths: frozenset[int] | None = None
    missing_operators: frozenset[str] = frozenset()
    missing_types: frozenset[str] = frozenset()
    max_rank: int | None = None
    prefers_fixed_shapes: bool = False
    provider_options: Mapping[str, str] = field(default_factory=dict)
    session_options: Mapping[str, object] = field(default_factory=dict)


TARGETS = {
    target.name: target
    for target in (
        Target(
            "cpu",
            "any CPU",
            "CPUExecutionProvider",
            "onnxruntime",
            precisions=("fp32", "fp16", "int8"),
            fused={"MultiHeadAttention": "1.16", "CausalAttention": "1.18"},
        ),
        Target(
            "cuda",
            "NVIDIA GPUs",
            "CUDAExecutionProvider",
            "onnxruntime-gpu",
            opsets=range(14, 19),
        ),
        Target(
            "directml",
            "DirectX 12 GPUs on Windows",
            "DmlExecutionProvider",
            "onnxruntime-directml",
            opsets=range(14, 21),
            prefers_fixed_shapes=True,
            session_options={"enable_mem_pattern": False},
        ),
        Target("tensorrt", "NVIDIA GPUs through TensorRT", "TensorrtExecutionProvider", "onnxruntime-gpu"),
        Target("migraphx", "AMD GPUs on Linux", "MIGraphXExecutionProvider", "onnxruntime-migraphx"),
        Target("openvino", "Intel CPUs, GPUs and NPUs", "OpenVINOExecutionProvider", "onnxruntime-openvino"),
        Target(
            "coreml",
            "Apple silicon",
            "CoreMLExecutionProvider",
            "onnxruntime",
            prefers_fixed_shapes=True,
            provider_options={"ModelFormat": "MLProgram"},
        ),
        Target(
            "webgpu", "browsers, and GPUs through WebGPU", "WebGpuExecutionProvider", "onnxruntime-ep-webgpu"
        ),
        Target(
            "generic", "any ONNX runtime (standard operators only)", "CPUExecutionProvider", "onnxruntime"
        ),
    )
}
