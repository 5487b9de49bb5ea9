"""Our IR has the form that Intel's tools expect."""

import json
from xml.etree import ElementTree

import openvino
import pytest

import publisher
from tests.building import build
from tests.bundles import read_tree
from tests.drawing import IR, built


def read(artifact, component):
    return openvino.Core().read_model(artifact / component / "openvino_model.xml")


def test_operators_are_fp32_on_fp16_weights_that_are_marked_as_compressed(tiny):
    artifact = built(tiny("sd21"), **IR)
    model = read(artifact, "unet")
    assert {port.any_name: port.element_type.get_type_name() for port in (*model.inputs, *model.outputs)} == {
        "sample": "f32",
        "timestep": "i64",
        "encoder_hidden_states": "f32",
        "out_sample": "f32",
    }
    halves = [node for node in model.get_ops() if node.get_output_element_type(0) == openvino.Type.f16]
    assert len(halves) > 100 and {node.get_type_name() for node in halves} == {"Constant"}
    readers = [each.get_node() for node in halves for each in node.output(0).get_target_inputs()]
    assert all("decompression_0" in node.get_rt_info() for node in readers)
    assert [port.any_name for port in read(artifact, "vae_encoder").outputs] == ["latent_parameters"]


def test_what_the_graph_has_in_fp32_is_marked_so_that_a_gpu_does_not_narrow_it(tiny):
    def marked(family, **variant):
        nodes = read(built(tiny(family), **IR | variant), "unet").get_ops()
        kinds = {
            node.get_type_name() for node in nodes if "DisablePrecisionConversion_0" in node.get_rt_info()
        }
        return kinds & {"Convolution", "Sin", "Softmax"}

    # The config of SD2.1 asks for attention in fp32.
    assert (marked("sd15"), marked("sd21")) == ({"Sin"}, {"Sin", "Softmax"})
    assert marked("sd21", precision="fp32") == set()


def test_weights_in_blocks_are_still_multiplied_as_they_are_stored(tiny):
    artifact = built(tiny("flux1-dev"), **IR, weights="int4")
    layers = ElementTree.parse(artifact / "transformer/openvino_model.xml").iterfind("layers/layer")
    stored = [each for each in layers if each.find("data[@element_type='u4']") is not None]
    compiled = openvino.compile_model(read(artifact, "transformer"), "CPU").get_runtime_model()
    kernels = [node.get_rt_info()["layerType"].value for node in compiled.get_ops()]
    assert len(stored) > 10 and kernels.count("FullyConnected") > 10
    assert any(node.get_output_element_type(0) == openvino.Type.u4 for node in compiled.get_ops())


@pytest.mark.parametrize("family", ["sd15", "flux2-klein-4b"])
def test_a_tokenizers_ir_is_the_same_each_time_and_names_no_place(tiny, family, tmp_path):
    first, second = (
        read_tree(
            build(tmp_path / name, tiny(family), IR, check="none", rebuild=True, components=["text_encoder"])
        )
        for name in "ab"
    )
    for path in ("tokenizer/openvino_tokenizer.xml", "tokenizer/openvino_tokenizer.bin"):
        assert first[path] == second[path]
        assert b"/tmp" not in first[path]


def test_the_safety_checker_runs_though_the_index_does_not_list_it(tiny):
    artifact = built(tiny("sd15"), **IR)
    assert json.loads((artifact / "model_index.json").read_text())["safety_checker"] == [None, None]
    assert publisher.load_pipeline(artifact)("a cat", num_inference_steps=2).nsfw_content_detected == [False]
