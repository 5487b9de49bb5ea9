import json
import os
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from publisher import events
from publisher.errors import SourceError
from publisher.sources.locations import pinning
from publisher.sources.opening import open_checkpoint
from tests import models
from tests.sources.support import (
    assert_holds,
    assert_same_weights,
    copy_of,
    edit_json,
    opened,
    recipe_of,
    weights_in,
)

UNET = f"unet/{models.DIFFUSERS_WEIGHTS}"


@pytest.fixture
def folder(tiny, tmp_path):
    return copy_of(tiny("sd15"), tmp_path)


@pytest.mark.parametrize("family", models.PIPELINES)
def test_a_pipeline_gives_its_tensors_and_family(tiny, family):
    checkpoint = opened(tiny(family))
    assert checkpoint.family == family
    assert set(checkpoint.networks) == {file.parent.name for file in tiny(family).glob("*/*.safetensors")}
    for name, network in checkpoint.networks.items():
        assert_holds(network, {key: t.numpy() for key, t in weights_in(tiny(family) / name).items()})


def test_old_vae_attention_names_load_as_in_diffusers(tiny, tmp_path):
    vae = copy_of(tiny("vae"), tmp_path)
    tensors = weights_in(vae)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    save_file(tensors, vae / models.DIFFUSERS_WEIGHTS)
    checkpoint = opened(vae)
    assert (checkpoint.index, checkpoint.family) == (None, None)
    assert_holds(checkpoint.networks["vae"], diffusers.AutoencoderKL.from_pretrained(vae))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"safe_serialization": False},
        {"max_shard_size": "1MB"},
        {"variant": "fp16", "max_shard_size": "1MB"},
    ],
)
def test_whatever_the_libraries_save_gives_the_same_tensors(tiny, tmp_path, options):
    diffusers.DiffusionPipeline.from_pretrained(tiny("sd15")).save_pretrained(tmp_path, **options)
    checkpoint, original = opened(tmp_path), opened(tiny("sd15"))
    assert_same_weights(checkpoint, original)
    for name in ("tokenizer/vocab.json", "tokenizer/merges.txt"):
        assert checkpoint.files[name] == original.files[name]
    described = [checkpoint.index, [n.config for n in checkpoint.networks.values()], checkpoint.files]
    assert tiny("sd15").parent.name not in repr(described)


def test_a_resaved_tokenizer_keeps_its_padding(tiny, tmp_path):
    folder = copy_of(tiny("sd21"), tmp_path)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder / "tokenizer")
    shutil.rmtree(folder / "tokenizer")
    tokenizer.save_pretrained(folder / "tokenizer")
    files = opened(folder).files
    assert json.loads(files["tokenizer/special_tokens_map.json"])["pad_token"] == "!"
    (tmp_path / "tokenizer").mkdir()
    for name in filter(lambda name: name.startswith("tokenizer/"), files):
        (tmp_path / name).write_bytes(files[name])
    carried = transformers.CLIPTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert carried("The cat", padding="max_length") == tokenizer("The cat", padding="max_length")


def test_full_precision_is_preferred_to_half(tiny, folder):
    tensors = weights_in(folder / "unet")
    (folder / UNET).unlink()
    torch.save(tensors, folder / "unet/diffusion_pytorch_model.bin")
    save_file({n: t.half() for n, t in tensors.items()}, folder / UNET.replace(".safe", ".fp16.safe"))
    assert_same_weights(opened(folder), opened(tiny("sd15")))


def test_local_paths_reach_no_config_or_file(folder):
    edit_json(folder / "unet/config.json", _name_or_path="/home/ada/sd")
    edit_json(folder / "safety_checker/config.json", text_config={"_name_or_path": "ada/clip"})
    edit_json(folder / "scheduler/scheduler_config.json", resumed_from="C:\\Users\\ada\\run")
    edit_json(folder / "tokenizer/tokenizer_config.json", name_or_path="ada", vocab_file="ada/vocab.json")
    edit_json(folder / "model_index.json", _name_or_path="~/ada/sd")
    checkpoint = opened(folder)
    assert "ada" not in repr([checkpoint.index, [n.config for n in checkpoint.networks.values()]])
    assert b"ada" not in b"".join(checkpoint.files.values())
    assert str(folder.parent) not in pinning.pin(recipe_of(folder)).model_dump_json()


def test_carried_files_are_modernised_and_the_licence_kept(folder):
    edit_json(folder / "model_index.json", feature_extractor=["transformers", "CLIPFeatureExtractor"])
    (folder / "LICENSE.md").write_bytes(b"Use restrictions\n")
    (folder / "notes.txt").write_text("private")
    checkpoint = opened(folder)
    assert checkpoint.index["feature_extractor"] == ["transformers", "CLIPImageProcessor"]
    assert b"CLIPFeatureExtractor" not in b"".join(checkpoint.files.values())
    assert [name for name in checkpoint.files if "/" not in name] == ["LICENSE.md"]


def test_a_folder_saved_on_windows_gives_the_same_files(tiny, folder):
    for file in [*folder.rglob("*.json"), *folder.rglob("*.txt")]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert opened(folder).files == opened(tiny("sd15")).files


def test_only_wanted_networks_are_opened_or_hashed(folder):
    recipe = recipe_of(folder, components=("unet", "vae_decoder"))
    before = pinning.pin(recipe)
    (folder / "text_encoder/model.safetensors").write_bytes(b"rubbish")
    (folder / "recipe.yaml").write_text("name: model")
    checkpoint = open_checkpoint(recipe, before)
    assert set(checkpoint.networks) == {"unet", "vae"}
    assert checkpoint.index["safety_checker"][1] == "StableDiffusionSafetyChecker"


def test_an_edit_that_keeps_size_and_mtime_is_noticed(folder):
    recipe, file = recipe_of(folder), folder / UNET
    lineage, status = pinning.pin(recipe), file.stat()
    before = open_checkpoint(recipe, lineage)
    seen = []
    with events.listening(seen.append):
        assert pinning.pin(recipe) == lineage
    assert not seen, "an untouched file is not hashed again"

    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    if os.name != "nt":  # Windows keeps no change time.
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(SourceError, match="has changed"):
        open_checkpoint(recipe, lineage)
    after = opened(folder)
    assert [n for n in after.networks if after.networks[n].fingerprint != before.networks[n].fingerprint] == [
        "unet"
    ]


def test_a_file_replaced_during_a_build_is_not_read(folder):
    tensor = opened(folder).networks["unet"].tensors["conv_in.weight"]
    (folder / UNET).write_bytes((folder / UNET).read_bytes() + b" ")
    with pytest.raises(SourceError, match="has changed"):
        tensor.read()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / UNET).unlink(), "unet has no weights"),
        (lambda f: (f / UNET).rename(f / UNET.replace(".", "-00001-of-00002.")), "1 of 2 shards"),
        (lambda f: (f / "unet/config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "unet/config.json").write_text('{"a":' * 99 + "1" + "}" * 99), "nested past"),
        (lambda f: edit_json(f / "unet/config.json", layers_per_block="two"), "wrong layers_per_block"),
        (lambda f: (f / "tokenizer/merges.txt").unlink(), "merges.txt is missing"),
        (lambda f: shutil.rmtree(f / "safety_checker"), "safety_checker: false"),
        (lambda f: edit_json(f / "model_index.json", _class_name="FluxPipeline"), "is a FluxPipeline"),
        (
            lambda f: edit_json(f / "model_index.json", vae=["diffusers", "AutoencoderTiny"]),
            "AutoencoderTiny",
        ),
        (lambda f: (f / "model_index.json").unlink(), "holds no model"),
    ],
)
def test_a_broken_folder_names_the_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(SourceError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("family", "source", "fields", "message"),
    [
        ("sd15", {"ema": True}, {}, "no separate EMA"),
        ("sd15", {"family": "sdxl-base"}, {}, "not sdxl-base"),
        ("sd15", {"sha256": "0" * 64}, {}, "is a folder"),
        ("sd21", {"prediction_type": "epsilon"}, {}, "the source is v_prediction"),
        ("sd15", {}, {"components": ("text_encoder_2",)}, "has no text_encoder_2"),
        ("vae", {}, {"components": ("unet",)}, "has no unet"),
        ("vae", {}, {"clip_skip": 2}, "`clip_skip` does not apply"),
    ],
)
def test_fields_that_do_not_fit_the_source_are_refused(tiny, family, source, fields, message):
    with pytest.raises(SourceError, match=message):
        opened({"path": tiny(family), **source}, **fields)


def test_pinning_needs_no_heavy_library_and_opening_no_torch(tiny):
    script = f"""
import sys
from publisher.sources.locations import pinning
from publisher.recipe.spec import Recipe
recipe = Recipe.model_validate_json({recipe_of(tiny("sd15")).model_dump_json()!r})
lineage = pinning.pin(recipe)
assert not {{"numpy", "huggingface_hub"}} & set(sys.modules)
from publisher.sources.opening import open_checkpoint
open_checkpoint(recipe, lineage).networks["unet"].tensors["conv_in.weight"].read()
assert not {{"torch", "diffusers", "huggingface_hub"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
