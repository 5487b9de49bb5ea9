"""Exports whose weights are read back, and what keeps an export from that."""

import shutil
import subprocess
import sys
import warnings

import diffusers
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from publisher import events
from publisher.artifact.reading import read_manifest
from publisher.build_key import source_parts_of
from publisher.code_hashes import files_used
from publisher.errors import BuildError, SourceError
from tests import building, models
from tests.builder.exports import export_graph, resave, truncate, zero_second_half
from tests.sources.support import edit_json, save
from tests.sources.test_lora import kohya_lora

CUDA = {"precision": "fp16", "target": "cuda"}
DECODER = "vae_decoder/model.onnx"


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "export")


@pytest.fixture
def build(tiny, tmp_path):
    """Gives the manifest. It is unchecked unless asked, since reading back compares at every level."""

    def build_from(export, variant=None, check="none", config=None, **fields):
        source = {"path": str(export), "config": str(config or tiny("sd15"))}
        return read_manifest(building.build(tmp_path / "work", source, variant, check=check, **fields))

    return build_from


@pytest.fixture
def from_checkpoint(tiny, tmp_path):
    def build_from(variant=None, source=None, **fields):
        folder = building.build(tmp_path / "plain", source or tiny("sd15"), variant, check="none", **fields)
        return read_manifest(folder)

    return build_from


def export_again(folder, *arguments, **options):
    shutil.rmtree(folder)
    with warnings.catch_warnings(action="ignore"):
        export_graph(folder, *arguments, **options)


def export_decoder(folder, source, dtype=torch.float32, batch=1, **options):
    vae = diffusers.AutoencoderKL.from_pretrained(source / "vae").to(dtype)
    inputs = {"latent_sample": torch.randn(batch, 4, 6, 10, dtype=dtype)}
    export_again(
        folder / "vae_decoder", vae, lambda vae, z: vae.decode(z).sample, inputs, ["sample"], **options
    )


def test_an_export_gives_the_artifact_of_its_checkpoint(exported, build, from_checkpoint, tmp_path):
    manifest, expected = build(exported, CUDA), from_checkpoint(CUDA)
    assert manifest.digest == expected.digest
    assert "safety_checker" in manifest.components
    assert manifest.components["unet"].fused["MultiHeadAttention"]
    assert not manifest.repacked
    assert "read back from an ONNX export" in (tmp_path / "work/out/v/README.md").read_text("utf-8")

    def folders(each):
        return {file.parent.name for file in files_used(source_parts_of(each.build_key))}

    assert folders(manifest) - folders(expected) >= {"exports", "onnx_export", "repacking"}


def test_the_recipes_changes_apply(tiny, exported, build, from_checkpoint, tmp_path):
    changes = {
        "loras": [{"path": str(save(kohya_lora(tiny("sd15")), tmp_path / "style.safetensors"))}],
        "vae": {"path": str(tiny("vae"))},
        "controlnets": {"edges": {"path": str(models.make_controlnet("sd15", tmp_path / "edges"))}},
        "clip_skip": 2,
    }
    variant = {"opset": 20, "size": "64x128", "batch": 1}
    assert build(exported, variant, **changes).digest == from_checkpoint(variant, **changes).digest


def test_a_decoder_without_its_encoder_is_checked(copy, build):
    shutil.rmtree(copy / "vae_encoder")
    manifest = build(copy, CUDA, "quick", components=["vae_decoder"])
    assert not manifest.repacked
    assert "vae_encoder" in manifest.left_out
    assert manifest.components["vae_decoder"].check.unrounded_error < 1e-4


@pytest.mark.slow
def test_an_export_without_an_encoder_is_quantized_and_draws_samples(copy, build):
    for name in ("vae_encoder", "safety_checker"):
        shutil.rmtree(copy / name)
    manifest = build(copy, {"precision": "int8"}, "quick", samples=[{"prompt": "the cat", "steps": 2}])
    assert set(manifest.left_out) == {"vae_encoder", "safety_checker"}
    assert manifest.components["unet"].precision == "int8"
    assert manifest.drawing.psnr > manifest.drawing.least_psnr
    assert len(manifest.samples) == 1


def test_a_second_build_imports_no_torch(exported, build, tmp_path):
    build(exported, components=["vae_decoder"])
    script = "import publisher, sys; publisher.build(*sys.argv[1:], check='none'); "
    script += "assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "work/recipe.yaml", tmp_path / "again"], check=True
    )


def with_old_attention_names(model):
    for node in model.graph.node:
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            node.name = node.name.replace(new, old)


def under_a_wrapper(model):
    for node in model.graph.node:
        node.name = f"/pipeline/vae{node.name}"


SPELLINGS = {
    "old attention names": lambda copy, source: resave(copy / DECODER, with_old_attention_names),
    "a wrapper": lambda copy, source: resave(copy / DECODER, under_a_wrapper),
    "external data": lambda copy, source: resave(copy / DECODER, location="model.onnx_data"),
    "nothing folded": lambda copy, source: export_decoder(copy, source, do_constant_folding=False),
    "fixed shapes": lambda copy, source: export_decoder(copy, source, batch=2, dynamic_axes=None),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_however_it_was_exported_the_weights_are_the_same(tiny, copy, build, from_checkpoint, spelling):
    SPELLINGS[spelling](copy, tiny("sd15"))
    assert (
        build(copy, components=["vae_decoder"]).digest == from_checkpoint(components=["vae_decoder"]).digest
    )


def test_equal_weights_that_share_an_initializer(tiny, copy, build, from_checkpoint, tmp_path):
    def equalize(tensors):
        for name, array in tensors.items():
            if array.ndim == 1:
                array.fill(1 if name.endswith("weight") else 0)

    source = building.changed_copy(
        tiny("sd15"), tmp_path / "equal", f"vae/{models.DIFFUSERS_WEIGHTS}", equalize
    )
    export_decoder(copy, source)
    assert any(node.op_type == "Identity" for node in onnx.load(copy / DECODER).graph.node)
    only = {"components": ["vae_decoder"]}
    assert build(copy, **only).digest == from_checkpoint(source=source, **only).digest


def test_an_fp16_export_is_an_fp16_checkpoint(copy, build, from_checkpoint, tmp_path):
    source = models.make_pipeline("sd15", tmp_path / "half", dtype=torch.float16)
    export_decoder(copy, source, torch.float16)
    only = {"components": ["vae_decoder"]}
    assert build(copy, **only).digest == from_checkpoint(source=source, **only).digest


def test_a_position_table_that_was_folded(tiny, copy, build, from_checkpoint):
    def fold(model):
        (lookup,) = (node for node in model.graph.node if "position_embedding/Gather" in node.name)
        (table,) = (tensor for tensor in model.graph.initializer if tensor.name == lookup.input[0])
        table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[None], "onnx::Add_1"))
        for node in model.graph.node:
            node.input[:] = [table.name if name == lookup.output[0] else name for name in node.input]
        model.graph.node.remove(lookup)

    resave(copy / "text_encoder/model.onnx", fold)
    only = {"components": ["text_encoder"]}
    assert build(copy, **only).digest == from_checkpoint(**only).digest


def test_an_inpainting_unet_overrules_a_borrowed_config(copy, build):
    def widen(model):
        (kernel,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith("conv_in.weight"))
        kernel.CopyFrom(
            numpy_helper.from_array(np.resize(numpy_helper.to_array(kernel), (32, 9, 3, 3)), kernel.name)
        )

    resave(copy / "unet/model.onnx", widen)
    manifest = build(copy, components=["unet"])
    assert (manifest.pipeline, manifest.repacked) == ("StableDiffusionInpaintPipeline", False)
    assert manifest.components["unet"].inputs[0].shape[1] == 9


def appended(operator, *constants, domain="", name="/extra/Node"):
    """An edit that passes the graph's result through one more node."""

    def edit(model):
        names = [f"added_{at}" for at in range(len(constants))]
        model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        model.graph.node[-1].output[0] = "before"
        model.graph.node.append(
            helper.make_node(operator, ["before", *names], ["sample"], name, domain=domain)
        )
        model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])

    return edit


def without_module_names(model):
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"


def without_a_bias(model):
    del model.graph.node[-1].input[2]


def quantized(model):
    scale = np.float32(0.05)
    appended("QuantizeLinear", scale)(model)
    model.graph.node[-1].output[0] = "steps"
    model.graph.node.append(helper.make_node("DequantizeLinear", ["steps", "added_0"], ["sample"]))


OBSTACLES = {
    "does not compute what its config describes: sample differs by 1.0e-03": appended(
        "Mul", np.float32(1.001)
    ),
    "has a weight, extra.weight, that its config does not": appended(
        "Conv", np.eye(3, dtype=np.float32)[..., None, None]
    ),
    "can be identified as decoder.conv_out.bias": without_a_bias,
    "are not named after their modules": without_module_names,
    "has fused operators already, such as Gelu": appended("Gelu", domain="com.microsoft"),
    "is quantized already": quantized,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_is_not_recognised_is_repacked_and_says_why(copy, build, cause):
    resave(copy / DECODER, OBSTACLES[cause])
    heard = []
    with events.listening(heard.append):
        manifest = build(copy, components=["vae_decoder"])
    assert manifest.repacked
    assert cause in manifest.notes[-1]
    assert any(cause in event.text for event in heard if isinstance(event, events.Notice))
    with pytest.raises(BuildError, match=cause):
        build(copy, {"size": "64x64"}, components=["vae_decoder"])
    with pytest.raises(SourceError, match=cause):
        build(copy, components=["vae_decoder"], clip_skip=2)


@pytest.mark.parametrize(
    ("component", "change"),
    [
        ("text_encoder", {"num_attention_heads": 4}),
        (
            "safety_checker",
            {"vision_config": models.SAFETY_CHECKER["vision_config"] | {"hidden_act": "gelu"}},
        ),
    ],
)
def test_a_config_that_only_fits_the_shapes_is_found_out(tiny, exported, build, tmp_path, component, change):
    config = shutil.copytree(tiny("sd15"), tmp_path / "config")
    edit_json(config / component / "config.json", **change)
    manifest = build(exported, config=config, components=[component])
    assert manifest.repacked
    assert f"{component} does not compute what its config describes" in manifest.notes[-1]


def test_keep_fp32_in_the_graphs_own_names_still_builds(exported, build):
    def repacks(module):
        variant = {"precision": "fp16", "target": "generic", "keep_fp32": [f"text_encoder.{module}"]}
        return build(exported, variant, components=["text_encoder"]).repacked

    assert repacks("module.encoder.layers.0")
    assert not repacks("encoder.layers.0")


@pytest.mark.parametrize(
    ("damage", "message"), [(zero_second_half, "stretch of zeros"), (truncate, "truncated")]
)
def test_damaged_weights_are_refused(copy, build, damage, message):
    resave(copy / DECODER, location="a.pb")
    damage(copy / "vae_decoder/a.pb")
    with pytest.raises(SourceError, match=message):
        build(copy, components=["vae_decoder"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base"])
def test_optimums_export_gives_the_fused_operators_and_weights_of_its_checkpoint(
    tiny, exported_by_optimum, build, from_checkpoint, family
):
    manifest = build(exported_by_optimum(family), CUDA, config=tiny(family))
    expected = from_checkpoint(CUDA, tiny(family), safety_checker=False)
    assert manifest.components["unet"].fused["GroupNorm"]
    assert manifest.components.keys() == expected.components.keys()
    for name, record in expected.components.items():
        assert manifest.components[name].fused == record.fused
        for file in (path for path in expected.files if path.startswith(f"{name}/")):
            assert manifest.files[file] == expected.files[file], file
