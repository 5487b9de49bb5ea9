"""Single files and their changes, through the whole build."""

import subprocess
import sys

import pytest
import torch
import yaml

import publisher
from publisher.artifact.reading import read_manifest
from publisher.errors import SourceError
from tests.sources.support import original_checkpoint, save
from tests.sources.test_lora import kohya_lora

BIAS = "model.diffusion_model.out.2.bias"


def write_recipe(folder, source, **fields):
    recipe = {"name": "model", "license": "mit", "source": {key: str(value) for key, value in source.items()}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | fields))
    return folder / "recipe.yaml"


def built(folder, source, **fields):
    return publisher.build(write_recipe(folder, source, **fields), folder / "out", check="none")["fp32-cpu"]


def test_a_single_file_gives_the_artifact_of_its_folder_and_a_fine_tune_needs_no_torch(tiny, tmp_path):
    tensors = original_checkpoint(tiny("sdxl-base"))
    source = {"path": save(tensors, tmp_path / "model.ckpt"), "config": tiny("sdxl-base")}
    digest = read_manifest(built(tmp_path, {"path": tiny("sdxl-base")})).digest
    assert read_manifest(built(tmp_path, source)).digest == digest

    save(tensors | {BIAS: tensors[BIAS] + 1}, source["path"])
    script = "import sys, publisher; publisher.build(*sys.argv[1:], check='none'); "
    script += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "recipe.yaml", tmp_path / "out"], check=True)
    assert read_manifest(tmp_path / "out/fp32-cpu").digest != digest


def test_changes_are_on_the_card_and_no_local_path_is(tiny, tmp_path):
    lora = save(kohya_lora(tiny("sd15")), tmp_path / "storybook.safetensors")
    changes = {"vae": {"path": str(tiny("vae"))}, "clip_skip": 2, "scheduler": "euler"}
    folder = built(tmp_path, {"path": tiny("sd15")}, loras=[{"path": str(lora), "scale": 0.35}], **changes)
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert all(fact in card for fact in ("storybook", "0.35", "EulerDiscreteScheduler"))
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert tmp_path.parent.name.encode() not in everything


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(BIAS), r"conv_out\.bias is missing"),
        (lambda tensors: tensors.update({BIAS: torch.ones(5)}), r"conv_out\.bias is \[5\], not \[4\]"),
        (lambda tensors: tensors[BIAS].fill_(torch.nan), r"conv_out\.bias holds NaN"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, change, message):
    tensors = original_checkpoint(tiny("sdxl-base"))
    change(tensors)
    with pytest.raises(SourceError, match=message):
        built(tmp_path, {"path": save(tensors, tmp_path / "model.safetensors"), "config": tiny("sdxl-base")})


@pytest.mark.slow
def test_the_real_sdxl_vae_gives_one_artifact_from_both_its_forms(tmp_path):
    repo = {"repo": "stabilityai/sdxl-vae", "revision": "6f5909a7e596173e25d4e97b07fd19cdf9611c76"}
    digest = read_manifest(built(tmp_path, repo)).digest
    assert read_manifest(built(tmp_path, repo | {"file": "sdxl_vae.safetensors"})).digest == digest
