"""Variants with `weights`: what they store, and that the gate catches each way of storing it wrongly."""

from dataclasses import replace

import numpy as np
import onnx
import openvino
import pytest

from publisher.checks import gate, lockstep, slices, stored_blocks
from publisher.errors import BuildError, CheckError, Fault
from publisher.precisions import WEIGHT_FORMATS
from publisher.quantization import block_choice
from publisher.runtime.openvino_graphs import openvino_core
from publisher.weights import evaluation, writer
from tests import models
from tests.building import build, changed_copy, graph_of, manifest_of

KLEIN, INT4 = "flux2-klein-4b", {"weights": "int4"}
ALONE = {"components": ["transformer"]}


def settings_by_module(artifact, component):
    return {
        node.name.split("/")[0]: {each.name: each.i for each in node.attribute}
        for node in graph_of(artifact, component).graph.node
        if node.op_type == "MatMulNBits"
    }


@pytest.fixture(scope="module")
def klein(tiny, tmp_path_factory):
    """A checked 4-bit klein, with its transformer's subject and cases as the gate was given them.

    It takes the paths of large networks: slices, one pass of torch for all probes, and a table in blocks.
    """
    seen, check = {}, gate.check

    def noting(subject, cases):
        seen[subject.name] = (subject, cases)
        return check(subject, cases)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gate, "check", noting)
        patch.setattr(lockstep, "LEAST_VALUES", 0)
        patch.setattr(slices, "SLICE_BYTES", 2**17)
        patch.setattr(block_choice, "_MOST_IN_FLOATS", 2**13)
        patch.setattr(block_choice, "_LARGEST_TABLE_IN_FLOATS", 2**13)
        artifact = build(tmp_path_factory.mktemp("klein"), tiny(KLEIN), INT4, rebuild=True)
    subject, cases = seen["transformer"]
    return artifact, replace(subject, model=artifact / "transformer/model.onnx"), cases


def test_plain_int4_gives_the_denoiser_4_bits_and_the_language_model_8(klein):
    artifact = klein[0]
    manifest = manifest_of(artifact)
    records = manifest["components"]
    assert manifest["variant"]["weights"] == "int4"
    assert [record["weights"] for record in records.values()] == ["int8", "int4", None, None]

    encoder, denoiser = (
        settings_by_module(artifact, name).values() for name in ("text_encoder", "transformer")
    )
    assert {(each["bits"], each["accuracy_level"], each["block_size"]) for each in encoder} == {(8, 4, 32)}
    assert {(4, 4), (8, 4)} <= {(each["bits"], each.get("accuracy_level")) for each in denoiser}
    tensors = graph_of(artifact, "text_encoder").graph.initializer
    assert onnx.TensorProto.INT8 in {each.data_type for each in tensors if "embed_tokens" in each.name}

    check = records["transformer"]["check"]
    assert check["unrounded_error"] < 1e-4 < check["relative_error"] < check["loss"] / 4
    # With the kernels that round activations, as `generate` has them.
    assert 30 < manifest["drawing"]["psnr"] < 80
    assert "Kept in 8 bits: the first" in (artifact / "README.md").read_text("utf-8")


def test_plain_int8_rounds_no_activations(tiny, tmp_path):
    artifact = build(tmp_path, tiny("z-image-turbo"), {"weights": "int8"}, components=["text_encoder"])
    assert not any("accuracy_level" in each for each in settings_by_module(artifact, "text_encoder").values())
    assert manifest_of(artifact)["components"]["text_encoder"]["check"]["relative_error"] < 1e-4


def test_activations_that_8_bits_would_ruin_are_left_as_they_are(tiny, tmp_path):
    def add_unused_outliers(tensors):
        for name in [name for name in tensors if name.endswith("ff.linear_in.weight")]:
            tensors[name][::16] *= 3000
            tensors[name.replace("linear_in", "linear_out")][:, ::16] = 0

    file = f"transformer/{models.DIFFUSERS_WEIGHTS}"
    source = changed_copy(tiny(KLEIN), tmp_path / "in", file, add_unused_outliers)
    artifact = build(tmp_path, source, INT4, **ALONE)
    assert not any("accuracy_level" in each for each in settings_by_module(artifact, "transformer").values())
    assert manifest_of(artifact)["components"]["transformer"]["check"]["relative_error"] < 1e-4


def change_one_code(codes, scales):
    codes[len(codes) // 2] ^= 1


def swap_nibbles(codes, scales):
    codes[:] = codes >> 4 | codes << 4


def change_one_scale(codes, scales):
    scales.view(np.float32)[1] *= 1.05


def halve_the_resolution(codes, scales):
    """Each code is then still the nearest, or next to it."""
    scales.view(np.float32)[:] *= 2
    codes[:] = ((codes & 15) + 9) // 2 | ((codes >> 4) + 9) // 2 << 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (change_one_code, "code"),
        (swap_nibbles, "code"),
        (change_one_scale, ""),
        (halve_the_resolution, "scale"),
    ],
)
def test_a_wrong_code_or_scale_is_a_fault(klein, damage, cause):
    _, subject, cases = klein
    graph, file = (
        onnx.load(subject.model, load_external_data=False).graph,
        subject.model.with_name("weights.pb"),
    )
    node = [each for each in graph.node if any(one.name == "bits" and one.i == 4 for one in each.attribute)][
        -1
    ]
    places = {each.name: onnx.external_data_helper.ExternalDataInfo(each) for each in graph.initializer}
    whole = file.read_bytes()
    data = np.frombuffer(whole, np.uint8).copy()
    damage(*(data[places[name].offset :][: places[name].length] for name in node.input[1:]))
    file.write_bytes(data)
    try:
        with pytest.raises(Fault, match=f"its weight {node.input[1]} has a {cause}"):
            gate.check(subject, cases)
    finally:
        file.write_bytes(whole)


def test_an_order_of_nibbles_that_only_our_own_reader_shares_is_a_fault(tiny, tmp_path, monkeypatch):
    def swapped(codes, grid):
        return codes >> 4 | codes << 4 if grid.bits == 4 else codes

    def write(weight, tensors, honest=writer.evaluate_blocks):
        codes, scales = honest(weight, tensors)
        return swapped(codes, weight.grid), scales

    def read(codes, scales, grid, shape, honest=stored_blocks.read_back):
        return honest(swapped(codes, grid), scales, grid, shape)

    monkeypatch.setattr(writer, "evaluate_blocks", write)
    monkeypatch.setattr(stored_blocks, "read_back", read)
    with pytest.raises(Fault, match="differs from the source with the same rounded weights"):
        build(tmp_path, tiny(KLEIN), INT4, rebuild=True, **ALONE)


def test_a_loss_past_the_limit_fails(klein):
    _, subject, cases = klein
    strict = replace(subject.loss, weights=replace(WEIGHT_FORMATS["int4"], loss_limit=0.01))
    with pytest.raises(CheckError, match="loses too much with int4 weights"):
        gate.check(replace(subject, loss=strict), cases)


@pytest.mark.parametrize(
    ("family", "component", "variant", "operator"),
    [
        ("sdxl-base", "unet", {"precision": "fp16", "target": "cuda"}, "MatMulNBits"),
        ("z-image-turbo", "transformer", {"precision": "fp16", "target": "tensorrt"}, "DequantizeLinear"),
        ("flux1-schnell", "transformer", {"precision": "bf16", "target": "cuda"}, "MatMulNBits"),
        ("sd35-medium", "transformer", {"target": "generic", "size": "64x96"}, "DequantizeLinear"),
    ],
)
def test_each_family_and_form_passes_the_gate(tiny, tmp_path, family, component, variant, operator):
    artifact = build(tmp_path, tiny(family), INT4 | variant, components=[component])
    check = manifest_of(artifact)["components"][component]["check"]
    assert check["unrounded_error"] < 1e-4 and 0.02 < check["loss"] < 0.4
    operators = [node.op_type for node in graph_of(artifact, component).graph.node]
    assert operators.count(operator) > 15


def test_openvino_keeps_the_weights_compressed_and_multiplies_with_them(tiny, tmp_path):
    variant = INT4 | {"target": "openvino", "format": "openvino"}
    folder = build(tmp_path, tiny(KLEIN), variant, **ALONE) / "transformer"
    core = openvino_core()
    model = core.read_model(folder / "openvino_model.xml")
    stored = [node for node in model.get_ops() if node.get_type_name() == "Constant" and len(node.shape) == 3]
    compressed = [node for node in stored if node.get_element_type() in (openvino.Type.u4, openvino.Type.u8)]
    running = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).get_runtime_model()
    products = [node for node in running.get_ops() if node.rt_info["layerType"] == "FullyConnected"]
    types = [node.get_input_element_type(1).get_type_name() for node in products]
    assert types.count("u4") > 15 and types.count("u4") + types.count("u8") == len(compressed)


def test_a_layer_that_rounds_badly_gets_8_bits_even_with_no_checks(tiny, tmp_path):
    uneven, even, kept = (
        f"transformer_blocks.1.{name}" for name in ("ff.linear_out", "attn.to_out.0", "attn.to_v")
    )

    def add_outliers(tensors):
        tensors[f"{uneven}.weight"][:, ::32] *= 12

    source = changed_copy(
        tiny(KLEIN), tmp_path / "in", f"transformer/{models.DIFFUSERS_WEIGHTS}", add_outliers
    )
    artifact = build(tmp_path, source, INT4 | {"keep_fp32": [f"transformer.{kept}"]}, check="none", **ALONE)
    settings = settings_by_module(artifact, "transformer")
    assert (settings[uneven]["bits"], settings[even]["bits"]) == (8, 4)
    assert kept not in settings and "proj_out" not in settings
    assert f"measured to round badly ({uneven})" in str(manifest_of(artifact)["components"]["transformer"])


def test_threads_shards_and_reads_in_parts_change_no_weight(tiny, tmp_path, monkeypatch):
    def files(workers, most_read):
        monkeypatch.setattr(evaluation, "_MOST_READ", most_read)
        monkeypatch.setattr(writer, "WORKERS", workers)
        artifact = build(tmp_path, tiny(KLEIN), INT4, check="none", rebuild=True, shard_size="50kB", **ALONE)
        return manifest_of(artifact)["files"]

    assert len(first := files(1, 2**26)) > 15 and first == files(5, 1500)


@pytest.mark.parametrize(
    ("family", "variant", "message"),
    [
        ("vae", INT4, "reaches none of this variant's components"),
        ("sd15", {"precision": "bf16", "target": "cuda"}, "nothing in bf16. Use fp16"),
        (KLEIN, {"precision": "int8"}, "use `weights: int8`"),
        (KLEIN, {"precisions": {"vae": "bf16"}, "target": "cuda"}, "vae_encoder .* not in bf16"),
    ],
)
def test_what_a_network_cannot_take_is_refused(tiny, tmp_path, family, variant, message):
    with pytest.raises(BuildError, match=message):
        build(tmp_path, tiny(family), variant)


def test_bf16_has_fp32_ports_and_leaves_the_vae_in_fp16(tiny, tmp_path):
    manifest = manifest_of(
        build(tmp_path, tiny("z-image-turbo"), {"precision": "bf16", "target": "tensorrt"})
    )
    records = manifest["components"].values()
    assert [record["precision"] for record in records] == ["bf16", "bf16", "fp16", "fp16"]
    assert {port["dtype"] for record in records for port in record["outputs"]} == {"float32"}
    check = manifest["components"]["transformer"]["check"]
    assert check["unrounded_error"] < 1e-4 and 2e-3 < check["relative_error"] < 3e-2
    assert manifest["minimum_onnxruntime"] == "1.24" and manifest["drawing"]["psnr"] > 40
