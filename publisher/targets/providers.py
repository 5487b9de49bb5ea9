"""The execution providers, as data: one entry of `TARGETS` adds a target.

Operators and limits are those of onnxruntime 1.24's kernel registrations and provider pages.
"""

import json
from dataclasses import replace
from typing import TypeVar

from publisher.targets.target import ENGINE_FOLDER, Target

_First = TypeVar("_First")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _since(first: _First, names: str) -> dict[str, _First]:
    return dict.fromkeys(names.split(), first)


_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_NOT_ON_GPUS = "AffineGrid DeformConv Det GroupNormalization Mish NonMaxSuppression SplitToSequence Unique"
_COMMON_FUSED = "Attention BiasGelu EmbedLayerNormalization FastGelu FusedMatMul MatMulNBits"
_QUANTIZED = "DequantizeLinear QAttention QuantizeLinear"

_CPU = Target(
    "cpu",
    "any CPU",
    "CPUExecutionProvider",
    "onnxruntime",
    precisions=("fp32", "fp16", "int8"),
    javascript=("onnxruntime-node", "cpu"),
    fused={
        **_since("1.14", "DynamicQuantizeMatMul FastGelu SimplifiedLayerNormalization"),
        **_since("1.17", "RotaryEmbedding"),
        **_since("1.20", "BiasForAllHeads"),
        **_since("1.16", "MultiHeadAttention AttentionBias"),
        **_since("1.18", "CausalAttention"),
    },
    has_int8_operators=True,
    enlarges_last=True,
    shares_guided_attention=True,
    declares_image_shapes=False,
    other_fused=_names(
        f"{_COMMON_FUSED} {_QUANTIZED} FusedConv FusedGemm Gelu GroupQueryAttention MatMulIntegerToFloat "
        "QGemm QLinearAdd QLinearConcat QLinearConv QLinearMul QLinearSigmoid QLinearSoftmax QuickGelu "
        "SkipLayerNormalization"
    ),
    newest_opset=28,
)

_CUDA = Target(
    "cuda",
    "NVIDIA GPUs",
    "CUDAExecutionProvider",
    "onnxruntime-gpu",
    opsets=range(14, 19),
    precisions=("fp32", "fp16", "bf16"),
    # Not for daily use: this also takes fp16 convolutions off the tensor cores, which is ten times slower.
    exact_options={"use_tf32": "0"},
    fused={
        **_since("1.14", "Gelu GroupNorm NhwcConv QuickGelu SkipLayerNormalization"),
        **_since("1.14", "FastGelu SimplifiedLayerNormalization"),
        **_since("1.15", "AttentionBias BiasAdd MultiHeadAttention PackedAttention"),
        **_since("1.17", "BiasSplitGelu RotaryEmbedding SkipGroupNorm"),
        **_since("1.19", "CausalAttention"),
        **_since("1.20", "BiasForAllHeads"),
    },
    widths={"BiasSplitGelu": (2560, 5120, 6144, 10240, 12288), "BiasAdd": (320, 640, 1280)},
    # Measured on onnxruntime 1.32: flash attention gives noise for these when it splits the keys.
    faulty_heads={*range(136, 161, 8), *range(200, 225, 8)},
    merges_projections=True,
    fp32_inside_norms=True,
    fp16_variances=("SkipLayerNormalization",),
    other_fused=_names(f"{_COMMON_FUSED} {_QUANTIZED} FusedConv GroupQueryAttention"),
    missing_operators={
        **_since(1, f"{_NOT_ON_GPUS} Acos Asin Atan Bernoulli Cosh Multinomial Sinh Tan LpNormalization"),
        **_since(1, "ConvInteger DynamicQuantizeLinear QLinearConv QLinearMatMul"),
        **_since(19, "Equal Pad Resize Size"),
        **_since(20, "ConstantOfShape ReduceMax ReduceMin"),
        **_since(21, "Flatten Identity If Loop"),
        **_since(22, "ConvTranspose Cos InstanceNormalization MaxPool Sin Softplus"),
        **_since(24, "Cast Reshape Squeeze Transpose Unsqueeze"),
    },
)

_DIRECTML = Target(
    "directml",
    "DirectX 12 GPUs on Windows",
    "DmlExecutionProvider",
    "onnxruntime-directml",
    opsets=range(14, 21),
    first_with_opset=dict.fromkeys((18, 19, 20), "1.18"),
    fails_fixed_shapes_in=("1.17.0",),
    session_options={"enable_mem_pattern": False},
    fused=_since(
        "1.16",
        "AttentionBias BiasAdd BiasSplitGelu Gelu GroupNorm MultiHeadAttention NhwcConv PackedAttention "
        "QuickGelu SkipLayerNormalization",
    )
    | _since("1.18", "FastGelu RotaryEmbedding SimplifiedLayerNormalization"),
    first_fused_opset=16,
    # Measured on onnxruntime 1.16 and 1.30.
    fp16_variances=("GroupNorm", "LayerNormalization", "SkipLayerNormalization"),
    merges_projections=True,
    other_fused=_names(f"{_COMMON_FUSED} {_QUANTIZED} DynamicQuantizeMatMul MatMulIntegerToFloat QLinearAdd"),
    missing_operators={
        **_since(1, f"{_NOT_ON_GPUS} {_RANDOM} Attention Compress Gelu HardSwish Loop Scan"),
        **_since(18, "ScatterElements ScatterND"),
        **_since(20, "ConstantOfShape GridSample"),
    },
    missing_types=("float64",),
    newest_opset=20,
    prefers_fixed_shapes=True,
)

# Its package has DirectML built in. The vendors' providers that it fetches take no fused operators.
_WINDOWS_ML = replace(
    _DIRECTML,
    name="windowsml",
    summary="any GPU through Windows ML",
    package="onnxruntime-windowsml",
    first_onnxruntime="1.23",
    fused={},
    other_fused={*_DIRECTML.fused, *(_DIRECTML.other_fused or ())},
)

_TENSORRT = Target(
    "tensorrt",
    "NVIDIA GPUs through TensorRT",
    "TensorrtExecutionProvider",
    "onnxruntime-gpu",
    precisions=("fp32", "fp16", "bf16"),
    # From this one on, TensorRT keeps to the graph's own types, and so to what the graph keeps in fp32.
    first_onnxruntime="1.18",
    engine_options={"trt_engine_cache_enable": "True", "trt_engine_cache_path": ENGINE_FOLDER},
    missing_types=("float64",),
    newest_opset=24,
    prefers_fixed_shapes=True,
)

_TENSORRT_RTX = replace(
    _TENSORRT,
    name="tensorrt-rtx",
    summary="NVIDIA RTX GPUs through TensorRT-RTX",
    provider="NvTensorRTRTXExecutionProvider",
    package="onnxruntime-ep-nv-tensorrt-rtx",
    first_onnxruntime="1.24",
    engine_options={"nv_runtime_cache_path": ENGINE_FOLDER},
)

_MIGRAPHX = Target(
    "migraphx",
    "AMD GPUs on Linux",
    "MIGraphXExecutionProvider",
    "onnxruntime-migraphx",
    first_onnxruntime="1.23",
    engine_options={"migraphx_model_cache_dir": ENGINE_FOLDER},
    # No fused operators. Its parser spells them out in ways that overflow in fp16: GroupNorm squares its
    # input, and MultiHeadAttention scales after the product.
    other_fused=None,
    prefers_fixed_shapes=True,
)


def _openvino_config(**for_devices: str) -> str:
    """Left alone, OpenVINO ignores the graph's types: recent CPUs compute in bf16, and GPUs in fp16."""
    config = {
        "CPU": {"INFERENCE_PRECISION_HINT": "f32"},
        "GPU": {"EXECUTION_MODE_HINT": "ACCURACY"} | for_devices,
    }
    return json.dumps(config | ({"NPU": for_devices} if for_devices else {}))


_OPENVINO = Target(
    "openvino",
    "Intel CPUs, GPUs and NPUs",
    "OpenVINOExecutionProvider",
    "onnxruntime-ep-openvino",
    older_package="onnxruntime-openvino",
    precisions=("fp32", "fp16", "bf16", "int8"),
    first_onnxruntime="1.23",
    provider_options={"load_config": _openvino_config()},
    engine_options={"load_config": _openvino_config(CACHE_DIR=ENGINE_FOLDER)},
    other_fused=_names(f"{_COMMON_FUSED} FusedConv FusedGemm Gelu QuickGelu SkipLayerNormalization"),
    missing_types=("float64",),
)

_COREML = Target(
    "coreml",
    "Apple silicon",
    "CoreMLExecutionProvider",
    "onnxruntime",
    # Before this, nodes with external weights fall to the CPU, or the graph fails to load.
    first_onnxruntime="1.28",
    provider_options={"ModelFormat": "MLProgram"},
    engine_options={"ModelCacheDirectory": ENGINE_FOLDER},
    missing_operators=_since(1, f"{_RANDOM} Expand GatherND Greater ReduceL2"),
    missing_types=("float64",),
    newest_opset=25,
    max_rank=5,
    prefers_fixed_shapes=True,
)

_WEBGPU = Target(
    "webgpu",
    "browsers, and GPUs through WebGPU",
    "WebGpuExecutionProvider",
    "onnxruntime-ep-webgpu",
    first_onnxruntime="1.24",
    # Chromium holds no more than 2,145,386,496 bytes in an array.
    largest_file=2 * 10**9,
    # The largest buffer that every adapter must have.
    largest_scores=2**28,
    javascript=("onnxruntime-web", "webgpu"),
    # Its products add up in the type of their result. This changes that in the plugin 0.6, but in
    # onnxruntime-web 1.31 only for weights in blocks.
    provider_options={"enableMatmulFp32Accumulation": "1"},
    fp16_sums=True,
    # Not MultiHeadAttention: on the one adapter tried, Mesa's lavapipe, its flash kernel is off by 6%.
    # Not BiasSplitGelu, which fails there in fp16.
    fused=_since(
        "1.24",
        "BiasAdd FastGelu Gelu QuickGelu RotaryEmbedding SimplifiedLayerNormalization SkipLayerNormalization",
    ),
    widths={"BiasSplitGelu": (2560, 5120, 10240), "BiasAdd": (320, 640, 1280)},
    other_fused=_names(
        "Attention AttentionBias BiasForAllHeads BiasGelu BiasSplitGelu CausalAttention GroupNorm "
        "GroupQueryAttention MatMulNBits MultiHeadAttention"
    ),
    missing_operators=_since(1, _RANDOM),
    missing_types=("float64",),
    newest_opset=23,
)

_GENERIC = Target(
    "generic",
    "any ONNX runtime (standard operators only)",
    "CPUExecutionProvider",
    "onnxruntime",
    javascript=("onnxruntime-node", "cpu"),
    falls_back=False,
)

TARGETS = {
    target.name: target
    for target in (
        _CPU,
        _CUDA,
        _DIRECTML,
        _WINDOWS_ML,
        _TENSORRT,
        _TENSORRT_RTX,
        _MIGRAPHX,
        _OPENVINO,
        _COREML,
        _WEBGPU,
        _GENERIC,
    )
}
