"""What users stored with a release opens whole. Version 0.1.0 wrote or read formats/v1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import publisher
from publisher.recipe.catalog import load_catalog
from publisher.recipe.loader import load_recipe
from tests.building import manifest_of, run
from tests.bundles import read_tree
from tests.drawing import SAME_IN_FP16, draw, psnr
from tests.publishing import Site
from tests.sources.support import edit_json

V1 = Path(__file__).with_name("formats") / "v1"


def test_a_catalogue_and_its_recipe():
    catalog = load_catalog(V1 / "registry.yaml")
    assert (catalog.visibility, catalog.aliases) == ("public", {"my-model-onnx": {"default": "fp16-cuda"}})
    (recipe,) = map(load_recipe, catalog.recipes)
    assert list(recipe.variants) == [
        "fp16-cuda",
        *(f"fp16-directml-opset{n}-512x768-batch1" for n in (14, 15)),
    ]
    assert (recipe.source.ema, recipe.source.prediction_type) == (True, "v_prediction")
    assert (recipe.scheduler, recipe.clip_skip, recipe.loras[0].scale) == ("dpm++", 2, 0.8)
    assert (recipe.samples[0].steps, recipe.samples[0].size) == (20, (512, 512))


def test_a_folder_registry_is_pulled_verified_and_run(tmp_path):
    shutil.unpack_archive(V1 / "registry.zip", tmp_path)
    artifact = publisher.pull("vae:fp32-cpu.r1", source=tmp_path / "registry", output=tmp_path / "out")
    assert manifest_of(artifact)["format_version"] == 1
    picture = run(artifact, "vae_decoder", latent_sample=np.ones((1, 4, 2, 3), np.float32))["sample"]
    assert picture.shape == (1, 3, 16, 24) and picture.std() > 0


def test_openvino_ir_with_fp16_operators_and_a_float_timestep_draws_diffusers_picture(tmp_path):
    shutil.unpack_archive(V1 / "openvino-ir.zip", tmp_path)
    pipeline = publisher.load_pipeline(tmp_path / "fp16-openvino-ir", scheduler="euler", spacing="linspace")
    with Image.open(tmp_path / "diffusers.png") as expected:
        assert psnr(draw(pipeline, width=32, height=32)[0], expected) > SAME_IN_FP16


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A source, a built folder, a pulled folder, a registry and a cache, moved here from /v1."""
    shutil.unpack_archive(V1 / "workplace.zip", tmp_path)
    for note in tmp_path.glob("cache/pulls/*"):
        fields = json.loads(note.read_text())
        moved = {name: str(tmp_path / fields[name].removeprefix("/v1/")) for name in ("folder", "registry")}
        note.write_text(json.dumps(fields | moved))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "cache"))
    return Site("registry", model="vae")


def test_a_cache_serves_offline_and_is_cleaned_whole(old):
    old.run("verify", old.pull(output=None, offline=True))
    old.run("clean", "cache", "--pulled", "--yes")
    assert read_tree(Path("cache")) == {}


def test_output_folders_are_replaced_and_a_registry_takes_new_releases(old):
    card = Path("out/fp32-cpu/README.md").read_bytes()
    edit_json(Path("vae/config.json"), scaling_factor=0.5)
    old.run("build", "r.yaml", "-o", "out"), old.run("verify", "out/fp32-cpu")
    # Nothing shows whether the card of such a built folder was edited.
    assert Path("out/fp32-cpu.edited/README.md").read_bytes() == card

    assert old.json("publish", "r.yaml")[0]["release"] == 2
    assert old.json("pull", "vae", "-o", "pulled")["release"] == 2
    assert not Path("pulled.edited").exists()
    old.run("rollback", "vae"), old.run("retire", "vae:fp32-cpu", "--yes")
    old.run("verify", "vae:fp32-cpu.r1")
