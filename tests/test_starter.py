import hashlib
import re
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from publisher.cli.main import main
from publisher.families.known import FAMILIES
from publisher.recipe import shipped
from publisher.recipe.loader import load_recipe
from publisher.sources.locations import pinning
from publisher.sources.opening import open_checkpoint
from publisher.starter import draft_recipe
from tests.sources.support import opened, original_checkpoint, save, with_ema
from tests.sources.test_single_file import skeleton


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments, status=0):
    result = CliRunner().invoke(main, ["init", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def checkpoint_of(path):
    recipe = load_recipe(path)
    return open_checkpoint(recipe, pinning.pin(recipe))


def test_the_starter_loads_and_replaces_nothing_unasked():
    Path("recipe.yaml").write_text("mine")
    assert "--force" in init(status=1)
    assert Path("recipe.yaml").read_text() == "mine"
    init("--force")
    assert "fp32-cpu" in load_recipe("recipe.yaml").variants


def test_a_shipped_recipe_is_written_or_printed():
    assert "sd15-pruned-emaonly" in init("--list")
    assert init("sdxl-vae", "-o", "-") == shipped.text("sdxl-vae")
    init("sdxl-vae")
    assert load_recipe("sdxl-vae.yaml").name == "sdxl-vae-onnx"
    assert "Did you mean sdxl-vae?" in init("sdxl-va", status=1)


def test_a_file_gets_a_working_recipe_in_another_folder(tiny, tmp_path):
    file = save(with_ema(original_checkpoint(tiny("sd21"))), tmp_path / "My Mix é #2 (v1.5).ckpt")
    init(file, "--config", tiny("sd21"), "-o", "recipes/mix.yaml")
    recipe = load_recipe("recipes/mix.yaml")
    assert (recipe.name, recipe.license) == ("my-mix-e-2-v1.5-onnx", "openrail++")
    assert "# ema: true" in Path("recipes/mix.yaml").read_text(encoding="utf-8")
    assert checkpoint_of("recipes/mix.yaml").family == "sd21"


def test_an_undecided_family_is_asked_for_and_a_lone_unet_gets_its_base_model(tmp_path):
    file = skeleton(tmp_path, 1024)
    assert "--family sd21-base" in init(file, status=1)
    assert "Choose from" in init(file, "--family", "sd3", status=1)
    init(file, "--family", "sd21-base")
    recipe = load_recipe("skeleton-onnx.yaml")
    assert (recipe.source.repo, recipe.unet.path.name) == (FAMILIES["sd21-base"].repo, file.name)
    assert (recipe.vae, recipe.components) == (None, None)


def test_a_missing_vae_is_supplied(tmp_path):
    init(skeleton(tmp_path, 768, extra=["cond_stage_model.transformer.x"]))
    assert load_recipe("skeleton-onnx.yaml").vae.repo == "stabilityai/sd-vae-ft-mse"


@pytest.mark.parametrize(
    ("name", "metadata", "scheduler", "sampling"),
    [
        (
            "a",
            {"modelspec.architecture": "stable-diffusion-xl-turbo-v1"},
            "euler-a",
            {"steps": 1, "guidance": 0, "spacing": "trailing", "size": (512, 512)},
        ),
        ("sdxl_lightning_8step", {}, "euler", {"steps": 8, "guidance": 0, "spacing": "trailing"}),
        ("dreamXL_v2Lightning", {}, "dpm++-sde", {"steps": 6, "guidance": 2, "sigmas": "karras"}),
        ("a", {"modelspec.resolution": "832x1216"}, None, {"size": (832, 1216)}),
        ("plain", {}, None, {}),
    ],
)
def test_a_models_own_settings_are_written_out(tmp_path, name, metadata, scheduler, sampling):
    tensors = load_file(skeleton(tmp_path, 2048, extra=["conditioner.embedders.0.x"]))
    init(save(tensors, tmp_path / f"{name}.safetensors", metadata), "-o", "r.yaml")
    recipe = load_recipe("r.yaml")
    assert (recipe.scheduler, recipe.sampling.given()) == (scheduler, sampling)


@pytest.mark.parametrize(
    "extra",
    [["v_pred", "ztsnr"], ["model.diffusion_model.time_embed.cond_proj.weight"], ["edm_vpred.sigma_max"]],
)
def test_the_written_settings_build_what_no_settings_do(tiny, tmp_path, extra):
    markers = {name: torch.ones(32, 16) if "proj" in name else torch.tensor(120.0) for name in extra}
    file = save(original_checkpoint(tiny("sdxl-base")) | markers, tmp_path / "a.safetensors")
    init(file, "--config", tiny("sdxl-base"), "-o", "r.yaml")
    assert re.search("scheduler: (lcm|euler)|zero_terminal_snr: true", Path("r.yaml").read_text())
    assert checkpoint_of("r.yaml").files == opened({"path": file, "config": tiny("sdxl-base")}).files


@pytest.mark.parametrize("spelling", ["acme/Photo_XL", "https://huggingface.co/acme/Photo_XL/tree/main"])
def test_a_repository_is_pinned_without_downloading_weights(tiny, hub, spelling):
    commit = hub.seed("acme/Photo_XL", tiny("sdxl-base"))
    init(spelling)
    assert not hub.requests("download")
    assert load_recipe("photo-xl-onnx.yaml").source.revision == commit
    assert checkpoint_of("photo-xl-onnx.yaml").family == "sdxl-base"


def test_a_repositorys_only_file_and_a_link_are_pinned_by_hash(hub, tmp_path):
    file = skeleton(tmp_path, 2048, extra=["conditioner.embedders.0.x"])
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    hub.seed("acme/mix", {"mix.safetensors": file})
    url = f"{hub.url}/acme/mix/resolve/main/mix.safetensors"
    assert "--sha256" in init(url, status=1)
    for arguments in (["acme/mix"], [url, "--sha256", sha256]):
        init(*arguments, "--force")
        source = load_recipe("mix-onnx.yaml").source
        assert (source.family, source.sha256) == ("sdxl-base", sha256)


def test_different_models_get_different_names(tiny, tmp_path):
    names = []
    for number, folder in enumerate(
        ["猫", "犬", "mix 猫", "mix 犬", "a/model", "b/model", "My Mix", "my_mix"]
    ):
        shutil.copytree(tiny("vae"), tmp_path / folder)
        for _ in range(2):
            text = draft_recipe(str(tmp_path / folder), tmp_path, {}).text
            (tmp_path / f"{number}.yaml").write_text(text, encoding="utf-8")
            names.append(load_recipe(tmp_path / f"{number}.yaml").name)
    assert names[::2] == names[1::2]
    assert len(set(names)) == 8
    assert names[12] == "my-mix-onnx"
