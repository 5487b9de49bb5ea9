"""Scaled fp8 and GGUF files give the tensors of the plain file that they were made from."""

import contextlib
import json
import re
import tracemalloc

import diffusers
import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions, dequantize_gguf_tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Qwen3Config, Qwen3ForCausalLM, T5Config, T5ForConditionalGeneration

from publisher.errors import SourceError
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations.places import local_place
from tests.sources.support import assert_holds, opened, save
from tests.sources.transformer_files import original_transformer

Kind = gguf.GGMLQuantizationType
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.01, 0.1, 256)
QUANTIZED = [kind for kind in Kind if hasattr(gguf.quants, kind.name) and kind != Kind.BF16]


def read(file):
    contents = read_weights(local_place(file))
    arrays = {name: tensor.read() for name, tensor in contents.tensors.items()}
    assert all(array.shape == contents.tensors[name].shape for name, array in arrays.items())
    for name, tensor in contents.tensors.items():
        if tensor.rows and tensor.shape[0] > 40:
            assert np.array_equal(tensor.rows(3, 40).read(), arrays[name][3:40], equal_nan=True)
    return arrays


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def stating(layers):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}


def in_fp8(grid, dtype=E4M3):
    """The weight in fp8, its scales, and their product."""
    blocks = WEIGHT.reshape(grid[0], 64 // grid[0], grid[1], -1)
    scale = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(dtype).max
    stored = (blocks / scale).to(dtype)
    return stored.reshape(64, 256), scale.reshape(grid), (stored.float() * scale).reshape(64, 256).numpy()


@pytest.mark.parametrize(
    ("grid", "shape"),
    [
        ((1, 1), ()),
        ((1, 1), (1,)),
        ((64, 1), (64,)),
        ((64, 1), (64, 1)),
        ((64, 4), (64, 4, 1)),
        ((2, 8), (2, 8)),
    ],
)
@pytest.mark.parametrize(
    ("scale_name", "dtype", "further", "metadata"),
    [
        (
            "scale_weight",
            E4M3,
            {"m.scaled_fp8": torch.zeros(0, dtype=E4M3), "m.a.scale_input": torch.ones(())},
            None,
        ),
        ("scale_weight", E5M2, {"m.scaled_fp8": torch.zeros(2, dtype=E5M2)}, None),
        (
            "weight_scale",
            E4M3,
            {"m.a.input_scale": torch.ones(())},
            stating({"a": {"format": "float8_e4m3fn"}}),
        ),
        ("weight_scale", E4M3, {}, stating({"m.a": "float8_e4m3fn"})),
        ("weight_scale", E5M2, {"m.a.comfy_quant": as_bytes({"format": "float8_e5m2"})}, None),
        ("weight_scale_inv", E4M3, {}, None),
    ],
)
def test_a_weight_in_scaled_fp8_is_read_times_its_scale(
    tmp_path, grid, shape, scale_name, dtype, further, metadata
):
    stored, scale, expected = in_fp8(grid, dtype)
    plain = {"m.a.bias": torch.ones(64), "m.norm.scale": torch.ones(4)}
    tensors = {"m.a.weight": stored, f"m.a.{scale_name}": scale.reshape(shape)} | plain | further
    file = save(tensors, tmp_path / "a.safetensors", metadata)
    arrays, contents = read(file), read_weights(local_place(file))
    assert arrays.keys() == {"m.a.weight", *plain}
    assert np.array_equal(arrays["m.a.weight"], expected)
    assert np.array_equal(contents.tensors["m.a.weight"].rows(30, 35).read(), expected[30:35])
    assert np.linalg.norm(expected - WEIGHT.numpy()) < 0.06 * WEIGHT.norm()
    assert "a.safetensors is itself quantized (scaled fp8)" in contents.notes[0]


@pytest.mark.parametrize("name", ["a.safetensors", "a.ckpt"])
def test_a_scale_counts_beside_a_wider_weight_too(tmp_path, name):
    file = save({"a.weight": WEIGHT.half(), "a.scale_weight": torch.tensor(0.5)}, tmp_path / name)
    assert np.array_equal(read(file)["a.weight"], WEIGHT.half().float() / 2)
    assert read_weights(local_place(file)).tensors["a.weight"].map is None


def test_a_widened_file_that_kept_its_metadata_is_plain_and_can_be_mapped(tmp_path):
    file = save({"a.weight": WEIGHT.bfloat16()}, tmp_path / "a.safetensors", stating({"a": "nvfp4"}))
    contents = read_weights(local_place(file))
    assert not contents.notes
    assert np.array_equal(contents.tensors["a.weight"].map().astype(np.float32), WEIGHT.bfloat16().float())


ONE, PACKED = torch.ones(()), torch.ones(64, 128, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"scaled_fp8": torch.zeros(0)}, None, "its scales are missing"),
        ({"a.input_scale": ONE}, None, "its scale is missing"),
        ({}, stating({"a": "float8_e4m3fn"}), "its scale is missing"),
        ({"b.weight_scale": ONE}, None, "no weight of its own"),
        ({"a.weight_scale": ONE, "a.scale_weight": ONE}, None, "no weight of its own"),
        ({"a.scale": ONE}, None, "a scale of an unknown kind"),
        ({"a.weight_scale": torch.ones(256)}, None, "does not divide"),
        ({"a.weight_scale": ONE * 0}, None, "zero or not a number"),
        ({"a.weight_scale": ONE * torch.nan}, None, "zero or not a number"),
        ({}, {"_quantization_metadata": "[1"}, "malformed"),
        ({"a.weight": PACKED, "a.weight_scale": ONE, "a.weight_scale_2": ONE}, None, "NVFP4"),
        ({"a.weight": PACKED, "a.weight.absmax": ONE}, None, "NF4"),
        ({"b.qweight": PACKED, "b.wscales": ONE}, None, "SVDQuant"),
        ({"a.weight": PACKED.to(torch.int8), "a.weight_scale": ONE}, None, "as I8"),
        ({"a.weight_scale": PACKED[:, :8]}, None, "a.weight_scale as U8"),
        ({"a.weight_scale": ONE, "a.comfy_quant": as_bytes({"format": "mxfp8"})}, None, "is in mxfp8"),
        ({"a.weight_scale": ONE}, stating({"a": {"format": "float8_e4m3fn", "convrot": True}}), "rotated"),
    ],
)
def test_a_scale_is_never_dropped_or_guessed(tmp_path, tensors, metadata, message):
    file = save({"a.weight": in_fp8((1, 1))[0]} | tensors, tmp_path / "a.safetensors", metadata)
    with pytest.raises(SourceError, match=message):
        read(file)


def write_gguf(file, tensors, architecture="flux", lists=None):
    """Each tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(file, architecture)
    for key, values in (lists or {}).items():
        writer.add_array(key, values)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def quantized(array, kind=Kind.Q8_0):
    return gguf.quantize(np.asarray(array), kind), kind


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_each_gguf_type_is_dequantized(tmp_path, kind):
    """The package cannot make most types, and any bytes are valid blocks. diffusers has code of its own."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (300, 256 // block_size * block_bytes), np.uint8)
    found = read(write_gguf(tmp_path / "a.gguf", {"a.weight": (data, kind)}))["a.weight"]
    with np.errstate(all="ignore"):
        assert np.array_equal(found, gguf.dequantize(data, kind), equal_nan=True)
    if kind in dequantize_functions:
        blocks = torch.from_numpy(data).reshape(-1, block_bytes)
        theirs = dequantize_functions[kind](blocks, block_size, block_bytes, torch.float32).reshape(300, 256)
        np.testing.assert_allclose(found, theirs, rtol=1e-6)


def test_a_gguf_transformer_is_what_diffusers_loads(tiny, tmp_path):
    folder = tiny("flux2-klein-4b")
    tensors = {
        name: quantized(tensor, Kind.Q5_1) if tensor.ndim == 2 else tensor.numpy()
        for name, tensor in original_transformer(folder).items()
    }
    file = write_gguf(tmp_path / "klein.gguf", tensors)
    theirs = diffusers.Flux2Transformer2DModel.from_single_file(
        str(file),
        config=str(folder / "transformer"),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    )
    expected = {
        name: dequantize_gguf_tensor(each).detach().float().numpy()
        for name, each in theirs.named_parameters()
    }
    checkpoint = opened(folder, transformer={"path": file})
    # diffusers rounds to fp16 on the way.
    assert_holds(checkpoint.networks["transformer"], expected, 5e-4)
    assert "klein.gguf is itself quantized (Q5_1)" in " ".join(checkpoint.notes)


def test_gguf_tensors_get_back_their_shapes(tmp_path):
    kernel, token = WEIGHT.reshape(64, 16, 4, 4).numpy(), WEIGHT[0].bfloat16().float().numpy()
    tensors = {
        "conv.weight": quantized(WEIGHT),
        "x_pad_token": quantized(token, Kind.BF16),
        "model.diffusion_model.pos_embed": WEIGHT.half().numpy(),
    }
    file = write_gguf(tmp_path / "a", tensors, lists={"comfy.gguf.orig_shape.conv.weight": kernel.shape})
    arrays = read(file)
    assert np.abs(arrays["conv.weight"] - kernel).max() < 2e-3
    assert np.array_equal(arrays["x_pad_token"], token[None])
    assert np.array_equal(arrays["model.diffusion_model.pos_embed"], WEIGHT.half()[None])
    assert "quantized (Q8_0)" in read_weights(local_place(file)).notes[0]


@pytest.mark.parametrize("architecture", ["t5", "qwen3"])
def test_a_text_encoder_gets_back_its_names(tmp_path, architecture):
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 11}
    if architecture == "t5":
        model = T5ForConditionalGeneration(T5Config(**sizes, d_ff=8, d_kv=4, feed_forward_proj="gated-gelu"))
    else:
        model = Qwen3ForCausalLM(Qwen3Config(**sizes, intermediate_size=8, head_dim=4, num_key_value_heads=1))
    plain = {name: torch.rand_like(tensor).numpy() for name, tensor in model.named_parameters()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 11)
    stored = {names.get_name(name, (".weight",)): array for name, array in plain.items()}
    words = {"tokenizer.ggml.tokens": ["a", "bc"] * 50, "tokenizer.ggml.scores": [0.5] * 100}
    arrays = read(write_gguf(tmp_path / "a.gguf", stored, architecture, words))
    assert arrays.keys() == {name for name in plain if not name.startswith(("decoder.", "lm_head."))}
    assert all(np.array_equal(array, plain[name]) for name, array in arrays.items())


def test_reading_a_gguf_tensor_takes_little_more_than_its_values(tmp_path):
    data = quantized(WEIGHT.repeat(128, 1), Kind.Q4_0)
    file = write_gguf(tmp_path / "a.gguf", dict.fromkeys("abcd", data))
    tensors = read_weights(local_place(file)).tensors
    tracemalloc.start()
    size = max(tensor.read().nbytes for tensor in tensors.values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.4 * size


@pytest.fixture(scope="module")
def small_gguf(tmp_path_factory):
    tensors = {"a": np.ones((2, 3), np.float32), "b": quantized(WEIGHT[:16, :32])}
    lists = {"words": ["a", "b"], "comfy.gguf.orig_shape.b": [32, 16]}
    file = write_gguf(tmp_path_factory.mktemp("gguf") / "a.gguf", tensors, lists=lists)
    return file, file.read_bytes()


def test_every_truncated_gguf_file_is_refused_on_opening(small_gguf):
    file, content = small_gguf
    for size in range(4, len(content)):
        file.write_bytes(content[:size])
        with pytest.raises(SourceError, match="is truncated"):
            read_weights(local_place(file))


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    changes=st.dictionaries(st.integers(4, 280), st.sampled_from([0, 1, 2, 8, 9, 15, 127, 255]), max_size=3)
)
def test_a_damaged_gguf_header_gives_an_error_or_tensors_of_their_stated_shapes(small_gguf, changes):
    file, content = small_gguf
    file.write_bytes(bytes(changes.get(position, byte) for position, byte in enumerate(content)))
    with contextlib.suppress(SourceError):
        read(file)


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q8_0, "fp8"], ids=str)
def test_an_unfinished_download_of_a_quantized_file_is_refused(tmp_path, kind):
    if kind == "fp8":
        tensors = {"a.weight": in_fp8((1, 1))[0].repeat(8, 1), "a.weight_scale": ONE}
        file = save(tensors, tmp_path / "a.safetensors")
    else:
        file = write_gguf(tmp_path / "a.gguf", {"a.weight": quantized(WEIGHT.repeat(8, 1), kind)})
    content = file.read_bytes()
    file.write_bytes(content[:20_000] + bytes(16_384) + content[36_384:])
    with pytest.raises(SourceError, match="stretch of zeros"):
        read(file)


@pytest.mark.parametrize(
    ("tensors", "architecture", "message"),
    [
        ({"a": (np.ones((1, 292), np.uint8), Kind.Q8_K)}, "flux", "cannot dequantize a, of type Q8_K"),
        ({"token_embd.weight": WEIGHT.numpy()}, "llama", "a language model of the kind llama"),
    ],
)
def test_a_gguf_file_that_cannot_be_used_says_why(tmp_path, tensors, architecture, message):
    with pytest.raises(SourceError, match=re.escape(message)):
        read(write_gguf(tmp_path / "a.gguf", tensors, architecture))
