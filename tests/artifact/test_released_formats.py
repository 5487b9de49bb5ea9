"""What users stored with a release opens whole. Version 0.1.0 wrote or read formats/v1."""

import shutil
from pathlib import Path

import numpy as np

import publisher
from publisher.recipe.catalog import load_catalog
from publisher.recipe.loader import load_recipe
from tests.building import manifest_of, run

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
