"""Weights that are zeroed, surplus or ruined."""

import os
import time

import numpy as np
import pytest
import torch

import publisher
from publisher.errors import SourceError
from publisher.sources.formats.zeros import has_hole
from tests import models
from tests.building import build, manifest_of
from tests.drawing import SAME_IN_FP16, draw, psnr, torch_pipeline
from tests.sources.support import copy_of, edit_json, opened, original_checkpoint, save, weights_in
from tests.sources.test_lora import kohya_lora


def weights_file(folder):
    return next(folder.glob("*.safetensors"))


def change(folder, function):
    save(function(weights_in(folder)), weights_file(folder))


@pytest.mark.parametrize("network", ["unet", "vae", "text_encoder", "safety_checker"])
@pytest.mark.parametrize("where", [0.3, 0.55, 0.99])
def test_a_hole_in_any_file_is_refused_without_checks(tiny, tmp_path, network, where):
    file = weights_file(copy_of(tiny("sd15"), tmp_path) / network)
    data = bytearray(file.read_bytes())
    start = min(int(len(data) * where), len(data) - 32768)
    data[start : start + 32768] = bytes(32768)
    file.write_bytes(data)
    with pytest.raises(SourceError, match=f"{network}.*has a stretch of zeros"):
        build(tmp_path, file.parents[1], check="none")


def test_zeros_that_training_or_pruning_leaves_are_no_hole():
    def matrix():
        return np.random.default_rng(0).standard_normal((64, 4096)).astype(np.float16)

    pruned, underflown, holed, half = matrix(), matrix() * np.float16(0), matrix(), matrix()
    pruned[[3, 4, 63]] = 0
    holed.reshape(-1)[5000:20000] = 0
    half[32:] = 0
    found = [has_hole("a.weight", each, may_be_zero=False) for each in (pruned, underflown, holed, half)]
    assert found == [False, False, True, True]
    assert [has_hole(name, np.zeros(9999), may_be_zero=False) for name in ("a.bias", "norm.weight")] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("network", "name"),
    [
        ("unet", "encoder_hid_proj.image_embeds.weight"),
        ("unet", "mid_block.attentions.0.gate"),
        ("vae", "decoder.up_blocks.0.resnets.2.conv1.weight"),
        ("vae", "tone_mapper.weight"),
        ("text_encoder", "text_model.encoder.layers.3.mlp.fc1.bias"),
        ("safety_checker", "second_head.weight"),
    ],
)
def test_a_tensor_that_has_no_layer_is_named(tiny, tmp_path, network, name):
    folder = copy_of(tiny("sd15"), tmp_path)
    change(folder / network, lambda tensors: tensors | {name: torch.ones(2)})
    with pytest.raises(SourceError, match=f"{name} has no layer"):
        build(tmp_path, folder, check="none")


@pytest.mark.parametrize(("family", "layers"), [("sd15", 2), ("sd21", 1), ("sdxl-base", 2)])
def test_a_single_files_text_encoder_may_not_outgrow_its_config(tiny, tmp_path, family, layers):
    config = copy_of(tiny(family), tmp_path)
    edit_json(config / "text_encoder/config.json", num_hidden_layers=layers)
    source = {
        "path": str(save(original_checkpoint(tiny(family)), tmp_path / "a.safetensors")),
        "config": str(config),
    }
    with pytest.raises(SourceError, match=r"layers\.2\..* has no layer"):
        build(tmp_path, source, check="none")


RUINS = {
    "NaN": lambda t: t * torch.nan,
    "zero": torch.zeros_like,
    "huge": lambda t: t * 1e9,
    "garbage": lambda t: torch.rand_like(t) * 40 - 20,
    "missing": lambda t: None,
}


def ruined(folder, network, layer, ruin):
    def ruining(tensors):
        changed = {name: RUINS[ruin](t) if f".layers.{layer}." in name else t for name, t in tensors.items()}
        return {name: tensor for name, tensor in changed.items() if tensor is not None}

    change(folder / network, ruining)
    return folder


@pytest.mark.parametrize("ruin", RUINS)
def test_damage_in_the_layer_that_sdxl_never_reads_blocks_nothing(tiny, tmp_path, ruin):
    folder = ruined(copy_of(tiny("sdxl-base"), tmp_path), "text_encoder", 2, ruin)
    artifact = build(tmp_path, folder, {"precision": "fp16"}, check="quick" if ruin == "NaN" else "none")
    assert (
        psnr(draw(publisher.load_pipeline(artifact))[0], draw(torch_pipeline(tiny("sdxl-base")))[0])
        > SAME_IN_FP16
    )
    assert "never reads it" in manifest_of(artifact)["notes"][0]


@pytest.mark.parametrize(
    ("family", "network", "layer"),
    [("sdxl-base", "text_encoder", 1), ("sdxl-base", "text_encoder_2", 2), ("sd15", "text_encoder", 2)],
)
def test_damage_in_a_layer_that_is_read_does(tiny, tmp_path, family, network, layer):
    folder = ruined(copy_of(tiny(family), tmp_path), network, layer, "NaN")
    with pytest.raises(SourceError, match="holds NaN"):
        build(tmp_path, folder, check="none")
    if family == "sd15":
        build(tmp_path, folder, check="none", clip_skip=2)


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no change time")
def test_an_edit_during_a_build_that_keeps_size_and_mtime_is_noticed(tiny, tmp_path):
    file = copy_of(tiny("sd15"), tmp_path) / "unet" / models.DIFFUSERS_WEIGHTS
    tensor, status = opened(file.parents[1]).networks["unet"].tensors["conv_in.weight"], file.stat()
    time.sleep(0.05)  # The file system's clock must tick.
    with file.open("r+b") as handle:
        handle.seek(-1, os.SEEK_END)
        handle.write(b"\1")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    for read in (tensor.read, tensor.map):
        with pytest.raises(SourceError, match="has changed"):
            read()


def test_a_lora_may_change_the_unread_layer_that_the_source_lacks(tiny, tmp_path):
    folder = ruined(copy_of(tiny("sdxl-base"), tmp_path), "text_encoder", 2, "missing")
    loras = [{"path": save(kohya_lora(tiny("sdxl-base")), tmp_path / "a.safetensors")}]
    name = "text_model.encoder.layers.1.mlp.fc1.weight"
    ours, sound = (
        opened(each, loras=loras).networks["text_encoder"].tensors[name].read()
        for each in (folder, tiny("sdxl-base"))
    )
    assert np.array_equal(ours, sound)


def test_what_lies_beside_a_files_networks_is_left_out_and_named(tiny, tmp_path):
    extras = {
        "control_model.input_hint_block.0.weight": torch.ones(2, 2),
        "first_stage_model.global_step": torch.tensor(7),
        "cond_stage_model.transformer.text_model.text_projection": torch.eye(32),
    }
    file = save(original_checkpoint(tiny("sd15")) | extras, tmp_path / "a.safetensors")
    artifact = build(tmp_path, {"path": str(file), "config": str(tiny("sd15"))}, check="none")
    (note,) = manifest_of(artifact)["notes"]
    assert note.startswith("1 of the file's tensors") and "control_model.input_hint_block" in note


def test_a_lora_may_have_ranks_of_zeros():
    down = np.ones((16, 1024), np.float32)
    down[8:] = 0
    assert not has_hole("a.lora_down.weight", down, may_be_zero=False)
    down[7, 500:] = 0
    assert has_hole("a.lora_down.weight", down, may_be_zero=False)
