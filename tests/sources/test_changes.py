from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers

from publisher.errors import SourceError
from publisher.families.known import FAMILIES
from publisher.sources.locations import pinning
from tests import models
from tests.sources.support import (
    arrays_of,
    assert_holds,
    copy_of,
    opened,
    original_checkpoint,
    original_vae,
    recipe_of,
    save,
    scheduler_of,
    weights_in,
)


@pytest.mark.parametrize("form", ["folder", "pipeline", "diffusers file", "original file", "checkpoint"])
def test_a_vae_is_swapped_in_from_any_form(tiny, tmp_path, form):
    donor = tiny("sd21")
    path = {
        "folder": lambda: donor / "vae",
        "pipeline": lambda: donor,
        "diffusers file": lambda: donor / "vae" / models.DIFFUSERS_WEIGHTS,
        "original file": lambda: save(original_vae(donor / "vae"), tmp_path / "anime.vae.pt"),
        "checkpoint": lambda: save(original_checkpoint(donor), tmp_path / "model.safetensors"),
    }[form]()
    swapped, plain = opened(tiny("sd15"), vae={"path": path}), opened(tiny("sd15"))
    assert_holds(swapped.networks["vae"], arrays_of(opened(donor).networks["vae"]))
    assert swapped.networks["vae"].fingerprint != plain.networks["vae"].fingerprint
    assert swapped.networks["unet"].fingerprint == plain.networks["unet"].fingerprint


def test_a_vae_of_another_latent_space_is_refused(tiny):
    with pytest.raises(SourceError, match=r"scaling_factor is 0\.18215, and the source's is 0\.13025"):
        opened(tiny("sdxl-base"), vae={"path": tiny("vae")})


@pytest.mark.parametrize(
    ("family", "clip_skip", "in_diffusers"), [("sd15", 1, 0), ("sd15", 2, 1), ("sd21", 2, 0), ("sd21", 3, 1)]
)
def test_clip_skip_gives_the_embedding_that_diffusers_does(tiny, family, clip_skip, in_diffusers):
    network = opened(tiny(family), clip_skip=clip_skip).networks["text_encoder"]
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig.from_dict(network.config))
    encoder.load_state_dict(
        {name.removeprefix("text_model."): torch.from_numpy(a) for name, a in arrays_of(network).items()}
    )
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny(family))
    # diffusers looks for a level of nesting that transformers 5 has dropped.
    pipeline.text_encoder.text_model = SimpleNamespace(
        final_layer_norm=pipeline.text_encoder.final_layer_norm
    )
    expected, _ = pipeline.encode_prompt("the cat", "cpu", 1, False, clip_skip=in_diffusers or None)
    ids = pipeline.tokenizer("the cat", padding="max_length", return_tensors="pt").input_ids
    torch.testing.assert_close(encoder(ids)[0], expected)


def test_clip_skip_that_cannot_be_built_in_is_refused(tiny):
    assert len(opened(tiny("sdxl-base"), clip_skip=2).networks["text_encoder"].tensors) == 52
    with pytest.raises(SourceError, match="run time"):
        opened(tiny("sdxl-base"), clip_skip=3)
    with pytest.raises(SourceError, match="the most is 3"):
        opened(tiny("sd15"), clip_skip=4)


def test_every_change_is_in_the_lineage(tiny, tmp_path):
    lora = save({"x": torch.ones(1)}, tmp_path / "style.safetensors")
    fields = {"clip_skip": 2, "scheduler": "ddim", "components": ("unet",), "safety_checker": False}
    recipe = recipe_of(
        tiny("sd15"), vae={"path": tiny("vae")}, loras=[{"path": lora, "scale": 0.5}], **fields
    )
    lineage = pinning.pin(recipe)
    assert {name: getattr(lineage, name) for name in fields} == fields
    assert (lineage.vae.name, lineage.loras[0].origin.name) == ("vae", "style.safetensors")
    assert (lineage.loras[0].scale, len(lineage.loras[0].origin.sha256)) == (0.5, 64)


@pytest.mark.parametrize(("family", "donor"), [("sdxl-base", "sd15"), ("sd15", "sdxl-base")])
def test_a_vae_file_of_another_family_is_told_by_its_unet_or_its_weights(tiny, tmp_path, family, donor):
    bare = original_vae(tiny(donor) / "vae")
    bare["post_quant_conv.weight"] = (
        torch.tensor(FAMILIES[donor].architecture.latent_space.post_quant_conv).reshape(4, 4, 1, 1).half()
    )
    for tensors in (original_checkpoint(tiny(donor)), bare):
        vae = {"path": save(tensors, tmp_path / "vae.safetensors")}
        with pytest.raises(SourceError, match="is a VAE for other models"):
            opened(tiny(family), vae=vae)
        opened(tiny(donor), vae=vae)


@pytest.mark.parametrize("form", ["folder", "pipeline", "diffusers file", "original file", "checkpoint"])
def test_a_unet_is_swapped_in_from_any_form(tiny, tmp_path, form):
    donor = models.make_pipeline("sdxl-base", tmp_path / "sdxl-donor", seed=1)
    whole = original_checkpoint(donor)
    path = {
        "folder": lambda: donor / "unet",
        "pipeline": lambda: donor,
        "diffusers file": lambda: save(weights_in(donor / "unet"), tmp_path / "fast.safetensors"),
        "original file": lambda: save(
            {n[22:]: t for n, t in whole.items() if n[:6] == "model."}, tmp_path / "a.ckpt"
        ),
        "checkpoint": lambda: save(whole, tmp_path / "model.safetensors"),
    }[form]()
    source = copy_of(tiny("sdxl-base"), tmp_path)
    (source / "unet" / models.DIFFUSERS_WEIGHTS).unlink()
    swapped = opened(source, unet={"path": path})
    assert_holds(swapped.networks["unet"], diffusers.UNet2DConditionModel.from_pretrained(donor / "unet"))
    assert swapped.networks["vae"].fingerprint == opened(tiny("sdxl-base")).networks["vae"].fingerprint


@pytest.mark.parametrize("as_file", [True, False])
def test_a_swapped_unet_brings_its_own_inputs(tiny, tmp_path, as_file):
    def swapped(**config):
        donor = models.make_pipeline("sd15", tmp_path / str(len(config)), unet=config) / "unet"
        return opened(
            tiny("sd15"), unet={"path": save(weights_in(donor), tmp_path / "u.pt") if as_file else donor}
        )

    assert swapped(in_channels=9).index["_class_name"] == "StableDiffusionInpaintPipeline"
    guided = swapped(time_cond_proj_dim=16, in_channels=4)
    assert (guided.index["scheduler"][1], guided.networks["unet"].config["time_cond_proj_dim"]) == (
        "LCMScheduler",
        16,
    )
    with pytest.raises(SourceError, match=r"other models|text features of width 48"):
        swapped(cross_attention_dim=48, in_channels=4, out_channels=4)


def test_a_swapped_unets_markers_count(tiny, tmp_path):
    unet = save(weights_in(tiny("sd15") / "unet") | {"v_pred": torch.ones(0)}, tmp_path / "a.safetensors")
    checkpoint = opened(tiny("sd15"), unet={"path": unet})
    assert scheduler_of(checkpoint)["prediction_type"] == "v_prediction"
    assert "v_pred" not in checkpoint.networks["unet"].tensors
