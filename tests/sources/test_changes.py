from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers

from publisher import sources
from publisher.errors import SourceError
from publisher.recipe.vocabulary import SCHEDULERS
from publisher.sources import changes
from tests import models
from tests.sources.support import (
    arrays_of,
    assert_holds,
    opened,
    original_checkpoint,
    original_vae,
    recipe_of,
    save,
    scheduler_of,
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


@pytest.mark.parametrize("class_name", SCHEDULERS.values())
def test_another_scheduler_keeps_the_noise_schedule(tiny, class_name):
    checkpoint = opened(tiny("sd21"), scheduler=class_name)
    assert checkpoint.index["scheduler"] == ["diffusers", class_name]
    scheduler = getattr(diffusers, class_name).from_config(scheduler_of(checkpoint))
    assert scheduler.config.prediction_type == "v_prediction"
    assert not scheduler.config.get("clip_sample")
    assert torch.equal(
        scheduler.betas, diffusers.DDIMScheduler.from_pretrained(tiny("sd21") / "scheduler").betas
    )
    takes_zero_snr = "rescale_betas_zero_snr" in scheduler.config
    assert takes_zero_snr == (class_name in changes._ZERO_SNR_SCHEDULERS)


def test_every_change_is_in_the_lineage(tiny, tmp_path):
    lora = save({"x": torch.ones(1)}, tmp_path / "style.safetensors")
    fields = {"clip_skip": 2, "scheduler": "DDIMScheduler", "components": ("unet",), "safety_checker": False}
    recipe = recipe_of(
        tiny("sd15"), vae={"path": tiny("vae")}, loras=[{"path": lora, "scale": 0.5}], **fields
    )
    lineage = sources.pin(recipe)
    assert {name: getattr(lineage, name) for name in fields} == fields
    assert (lineage.vae.name, lineage.loras[0].origin.name) == ("vae", "style.safetensors")
    assert (lineage.loras[0].scale, len(lineage.loras[0].origin.sha256)) == (0.5, 64)
