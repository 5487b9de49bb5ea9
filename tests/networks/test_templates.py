"""Templates of full-size networks, which need no weights."""

import functools
from collections import Counter

import onnx
import pytest

from publisher.checkpoint import Geometry
from publisher.errors import BuildError, SourceError
from publisher.families.components import role_of
from publisher.networks.templates import trace_template
from publisher.targets.providers import TARGETS
from publisher.template import GraphSpec
from tests import models

# diffusers' and transformers' defaults are nearly Stable Diffusion 1.5.
NETWORKS = {
    "unet": ("UNet2DConditionModel", {"cross_attention_dim": 768}),
    "vae_encoder": ("AutoencoderKL", models.VAE),
    "vae_decoder": ("AutoencoderKL", models.VAE),
    "text_encoder": ("CLIPTextModel", {"num_hidden_layers": 2}),
    "safety_checker": ("StableDiffusionSafetyChecker", models.SAFETY_CHECKER),
}


def spec_of(component, config=(), *, pooled_width=None, hidden_states=False, **settings):
    class_name, usual = NETWORKS[component]
    settings.setdefault("io_precision", settings.get("precision", "fp32"))
    return GraphSpec(
        component=component,
        role=role_of(component),
        class_name=class_name,
        config=usual | dict(config),
        geometry=Geometry(8, 77, hidden_states, pooled_width, 2),
        **settings,
    )


def template(component="unet", config=(), **settings):
    return trace_template(spec_of(component, config, **settings))


def model_of(*args, **settings):
    return onnx.load_from_string(template(*args, **settings).model)


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


@functools.cache
def gpu_unet(target):
    return model_of(target=target, precision="fp16")


def types_of(model):
    values = (*model.graph.value_info, *model.graph.input, *model.graph.output)
    return {value.name: value.type.tensor_type for value in values}


def test_cuda_gets_every_fusion():
    counts = operators(gpu_unet("cuda"))
    assert counts["MultiHeadAttention"] == 32
    assert counts["GroupNorm"] + counts["SkipGroupNorm"] == 61
    assert counts["SkipGroupNorm"] == 45
    assert (counts["BiasSplitGelu"], counts["BiasAdd"], counts["SkipLayerNormalization"]) == (16, 16, 32)
    assert (counts["Conv"], counts["NhwcConv"]) == (0, 52)
    # One on the way in and one on the way out.
    assert counts["Transpose"] == 2


def test_directml_gets_only_what_it_has():
    counts = operators(gpu_unet("directml"))
    assert (counts["GroupNorm"], counts["SkipGroupNorm"], counts["MultiHeadAttention"]) == (61, 0, 32)
    text = model_of("text_encoder", target="directml", precision="fp16")
    attentions = [node for node in text.graph.node if node.op_type == "MultiHeadAttention"]
    assert len(attentions) == 2
    assert all(node.input[5] and "unidirectional" not in str(node.attribute) for node in attentions)


def test_attention_is_packed_and_avoids_the_head_sizes_that_cuda_gets_wrong():
    model = gpu_unet("cuda")
    types = types_of(model)
    packed = [
        types[node.input[-1]].shape.dim for node in model.graph.node if node.op_type == "MultiHeadAttention"
    ]
    assert Counter(dims[3].dim_value for dims in packed) == {3: 16, 2: 16}
    assert {dims[4].dim_value for dims in packed} == {40, 80, 192}


def test_time_and_prompt_are_projected_for_many_blocks_at_once():
    model = gpu_unet("cuda")
    readers = Counter(node.input[0] for node in model.graph.node if node.op_type == "MatMul")
    assert readers["encoder_hidden_states"] == max(readers.values()) == 3


def test_kernels_are_not_given_widths_that_they_refuse():
    counts = operators(
        model_of(config={"block_out_channels": [384, 768, 96, 96]}, target="cuda", precision="fp16")
    )
    assert (counts["BiasSplitGelu"], counts["BiasAdd"]) == (5, 0)


@pytest.mark.parametrize("target", TARGETS)
def test_upcast_attention_is_honoured(target):
    model = model_of(config=models.UNETS["sd21"], target=target, precision="fp16")
    types = types_of(model)
    softmaxes = [node for node in model.graph.node if node.op_type in ("MultiHeadAttention", "Softmax")]
    assert {types[node.input[0]].elem_type for node in softmaxes} == {onnx.TensorProto.FLOAT}


def test_timestep_arithmetic_stays_in_fp32():
    model = model_of(config=models.UNETS["sdxl-base"], pooled_width=40, precision="fp16")
    types = types_of(model)
    waves = [node for node in model.graph.node if node.op_type in ("Sin", "Cos")]
    assert [types[node.input[0]].elem_type for node in waves] == [onnx.TensorProto.FLOAT] * 4


@pytest.mark.parametrize(
    ("opset", "ir_version"), [(14, 7), (15, 8), (16, 8), (17, 8), (18, 8), (19, 9), (20, 9), (21, 10)]
)
def test_every_opset_is_really_emitted(opset, ir_version):
    for component in NETWORKS:
        config = models.UNETS["sd15"] if component == "unet" else {}
        model = model_of(component, config, target="generic", precision="fp16", opset=opset)
        assert model.ir_version == ir_version
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
        for tensor in [tensor for tensor in model.graph.initializer if tensor.external_data]:
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
            model.graph.initializer.remove(tensor)
        onnx.checker.check_model(model, full_check=True)


def test_tracing_leaves_the_spec_as_it_was_for_its_cache_key():
    spec = spec_of("safety_checker", {"vision_config_dict": {}})
    before = spec.model_dump_json()
    trace_template(spec)
    assert spec.model_dump_json() == before


def test_directml_at_an_old_opset_suits_an_old_runtime():
    old = template(config=models.UNETS["sd15"], target="directml", precision="fp16", opset=15)
    assert (old.fused, old.minimum_onnxruntime) == ({}, "1.14")
    model = onnx.load_from_string(old.model)
    types = types_of(model)
    norms = [node for node in model.graph.node if node.op_type == "InstanceNormalization"]
    assert {len(types[node.input[0]].shape.dim) for node in norms} == {4}


@pytest.mark.parametrize("target", ["cpu", "directml", "generic"])
@pytest.mark.parametrize("component", NETWORKS)
def test_fixed_shapes_leave_no_shape_arithmetic(component, target):
    config = models.UNETS["sd15"] if component == "unet" else {}
    fixed = template(component, config, target=target, size=(88, 72), batch=2)
    assert "Shape" not in operators(onnx.load_from_string(fixed.model))
    assert all(isinstance(size, int) for port in fixed.inputs + fixed.outputs for size in port.shape)
    assert fixed.inputs[0].shape[0] == (4 if component == "unet" else 2)


def test_signatures_are_those_that_consumers_load():
    def signature(*args, **settings):
        made = template(*args, **settings)
        return {port.name: (port.dtype, *port.shape) for port in made.inputs}, [
            (port.name, *port.shape) for port in made.outputs
        ]

    assert signature(config=models.UNETS["sdxl-refiner"], pooled_width=40, precision="fp16") == (
        {
            "sample": ("float16", "batch_size", 4, "height", "width"),
            "timestep": ("float32", "steps"),
            "encoder_hidden_states": ("float16", "batch_size", "sequence_length", 48),
            "text_embeds": ("float16", "batch_size", 40),
            "time_ids": ("float16", "batch_size", 5),
        },
        [("out_sample", "batch_size", 4, "height", "width")],
    )
    assert signature("vae_decoder")[1] == [
        ("sample", "batch_size", 3, "latent_height * 8", "latent_width * 8")
    ]
    assert signature("vae_encoder")[1] == [
        ("latent_sample", "batch_size", 4, "sample_height / 8", "sample_width / 8"),
        ("latent_parameters", "batch_size", 8, "sample_height / 8", "sample_width / 8"),
    ]
    inputs, outputs = signature("text_encoder", hidden_states=True)
    assert inputs == {"input_ids": ("int32", "batch_size", "sequence_length")}
    assert [output[0] for output in outputs] == [
        "last_hidden_state",
        "pooler_output",
        *(f"hidden_states.{n}" for n in range(3)),
    ]


@pytest.mark.parametrize(
    ("config", "settings", "error", "message"),
    [
        ({"num_class_embeds": 10}, {}, BuildError, "num_class_embeds"),
        ({"layers_per_block": [1]}, {}, SourceError, "does not describe a UNet2DConditionModel"),
        ({}, {"precision": "fp16", "keep_fp32": ("conv_otu",)}, BuildError, "no module 'conv_otu'.*conv_out"),
    ],
)
def test_what_cannot_be_traced_is_named(config, settings, error, message):
    with pytest.raises(error, match=message):
        template(config=models.UNETS["sd15"] | config, **settings)
