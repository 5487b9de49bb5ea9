"""A graph's fixed sizes come from the configs of the networks around it, whether those are built or not."""

import pytest

from tests import models
from tests.building import build, manifest_of
from tests.sources.support import edit_json


def input_shapes(artifact, component):
    return {port["name"]: port["shape"] for port in manifest_of(artifact)["components"][component]["inputs"]}


@pytest.mark.parametrize("fields", [{}, {"components": ["unet"]}])
def test_a_long_clip_gives_the_unet_its_length(tmp_path, monkeypatch, fields):
    monkeypatch.setitem(models._CLIP, "max_position_embeddings", 248)
    source = models.make_pipeline("sd15", tmp_path / "source", safety_checker=False)
    edit_json(source / "tokenizer/tokenizer_config.json", model_max_length=248)
    artifact = build(tmp_path, source, {"batch": 1}, **fields)
    assert input_shapes(artifact, "unet")["encoder_hidden_states"] == [2, 248, 32]


@pytest.mark.parametrize("fields", [{}, {"components": ["unet"]}])
def test_a_vae_of_three_levels_gives_the_unet_latents_of_a_quarter(tmp_path, fields):
    levels = {
        name: models.VAE[name][1:] for name in ("block_out_channels", "down_block_types", "up_block_types")
    }
    source = models.make_pipeline("sd15", tmp_path / "source", vae=levels, safety_checker=False)
    artifact = build(tmp_path, source, {"size": "64x48"}, **fields)
    assert input_shapes(artifact, "unet")["sample"][2:] == [12, 16]
