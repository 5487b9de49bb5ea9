"""ControlNets in single files, and what is refused under `controlnets`."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from publisher.errors import RecipeError, SourceError
from tests import models
from tests.building import build, manifest_of
from tests.sources.support import opened, original_unet_name


def original_controlnet(folder):
    """Under the names of the original code."""
    tensors = load_file(folder / models.DIFFUSERS_WEIGHTS)
    hints = ["conv_in", *(f"blocks.{at}" for at in range(6)), "conv_out"]

    def original(name):
        module, _, kind = name.rpartition(".")
        if module.startswith("controlnet_cond_embedding."):
            return f"input_hint_block.{2 * hints.index(module.partition('.')[2])}.{kind}"
        if module.startswith("controlnet_down_blocks."):
            return f"zero_convs.{module.partition('.')[2]}.0.{kind}"
        return (
            f"middle_block_out.0.{kind}"
            if module == "controlnet_mid_block"
            else original_unet_name(name, tensors)
        )

    return {original(name): tensor for name, tensor in tensors.items()}


def files_of(folder, source, location):
    artifact = build(
        folder, source, check="none", components=["controlnets"], controlnets={"net": {"path": str(location)}}
    )
    files = manifest_of(artifact)["files"]
    return files["controlnet_net/model.onnx"], files["controlnet_net/weights.pb"]


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base"])
def test_a_single_file_gives_the_folders_graph(tiny, controlnet, tmp_path, family):
    folder = controlnet(family)
    original = original_controlnet(folder)
    torch.save(
        {f"control_model.{name}": tensor for name, tensor in original.items()}, tmp_path / "prefixed.pth"
    )
    save_file(original, tmp_path / "bare.safetensors")
    shutil.copy(folder / models.DIFFUSERS_WEIGHTS, tmp_path / "renamed.safetensors")
    expected = files_of(tmp_path / "out", tiny(family), folder)
    for file in (
        "prefixed.pth",
        "bare.safetensors",
        "renamed.safetensors",
        folder / models.DIFFUSERS_WEIGHTS,
    ):
        assert files_of(tmp_path / "out", tiny(family), tmp_path / file) == expected, file


def test_diffusers_reads_the_tests_single_file_as_the_folder(controlnet, tmp_path):
    folder = controlnet("sd15")
    torch.save(
        {f"control_model.{name}": each for name, each in original_controlnet(folder).items()},
        tmp_path / "prefixed.pth",
    )
    converted = diffusers.ControlNetModel.from_single_file(tmp_path / "prefixed.pth", config=str(folder))
    assert converted.state_dict().keys() == load_file(folder / models.DIFFUSERS_WEIGHTS).keys()
    assert all(
        map(
            torch.equal,
            converted.parameters(),
            diffusers.ControlNetModel.from_pretrained(folder).parameters(),
        )
    )


def test_a_small_controlnet_without_attention_is_told_from_its_tensors(tiny, controlnet, tmp_path):
    folder = controlnet("sdxl-base", down_block_types=("DownBlock2D",) * 3, mid_block_type="UNetMidBlock2D")
    file = shutil.copy(folder / models.DIFFUSERS_WEIGHTS, tmp_path / "small.safetensors")
    assert files_of(tmp_path / "out", tiny("sdxl-base"), file) == files_of(
        tmp_path / "out", tiny("sdxl-base"), folder
    )


@pytest.mark.parametrize(
    ("name", "yaml", "pools"),
    [
        ("control_v11e_sd15_shuffle", None, True),
        ("control_v11p_sd15_canny", None, False),
        ("renamed", "linear_start: 0.00085\nglobal_average_pooling: True\n", True),
        ("my_shuffle", "linear_start: 0.00085\n", False),
    ],
)
def test_a_single_file_pools_as_it_does_in_web_uis(tiny, controlnet, tmp_path, name, yaml, pools):
    save_file(original_controlnet(controlnet("sd15")), tmp_path / f"{name}.safetensors")
    if yaml:
        (tmp_path / f"{name}.yaml").write_text(yaml)
    checkpoint = opened(
        {"path": tiny("sd15")}, controlnets={"net": {"path": tmp_path / f"{name}.safetensors"}}
    )
    assert checkpoint.networks["controlnet_net"].config["global_pool_conditions"] is pools


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("task_embedding", "a union ControlNet"),
        ("difference", "the difference between a ControlNet and a base model"),
        ("lora_controlnet", "a Control-LoRA"),
    ],
)
def test_things_that_pass_for_controlnets_are_named(tiny, controlnet, tmp_path, extra, message):
    tensors = {
        f"control_model.{name}": each for name, each in original_controlnet(controlnet("sd15")).items()
    }
    save_file(tensors | {extra: torch.ones(1)}, tmp_path / "net.safetensors")
    with pytest.raises(SourceError, match=message):
        files_of(tmp_path, tiny("sd15"), tmp_path / "net.safetensors")


def test_a_wrong_model_under_controlnets_is_named(tiny, controlnet, tmp_path):
    other = shutil.copy(controlnet("sd21") / models.DIFFUSERS_WEIGHTS, tmp_path / "sd21.safetensors")
    for location, message in {
        controlnet("sd21"): "its cross_attention_dim is 48, and the source needs 32",
        other: "its cross_attention_dim is 48, and the source needs 32",
        controlnet("sd15", conditioning_embedding_out_channels=(4, 8)): "its pixels_per_latent is 2",
        tiny("sd15"): "a whole pipeline",
        tiny("vae"): "holds a AutoencoderKL",
        shutil.copy(
            tiny("vae") / models.DIFFUSERS_WEIGHTS, tmp_path / "vae.safetensors"
        ): "holds no ControlNet",
    }.items():
        with pytest.raises(SourceError, match=message):
            files_of(tmp_path, tiny("sd15"), location)
    with pytest.raises(SourceError, match="a ControlNet under `controlnets`"):
        build(tmp_path, controlnet("sd15"))
    with pytest.raises(RecipeError, match="not a usable name"):
        build(tmp_path, tiny("sd15"), controlnets={"../up": {"path": str(controlnet("sd15"))}})
    with pytest.raises(RecipeError, match="must list `controlnets`"):
        build(
            tmp_path, tiny("sd15"), components=["unet"], controlnets={"a": {"path": str(controlnet("sd15"))}}
        )
