"""What a source says about its sampling is honoured or refused, and the recipe has the last word."""

import functools
import json
import shutil

import diffusers
import pytest
import torch

import publisher
from publisher.errors import SourceError
from publisher.sources.formats import presets
from publisher.sources.locations import pinning
from tests import models
from tests.building import build
from tests.drawing import SAME_IN_FP32, draw, psnr, torch_pipeline
from tests.sources.support import (
    assert_holds,
    copy_of,
    edit_json,
    opened,
    original_checkpoint,
    original_vae,
    recipe_of,
    save,
    scheduler_of,
    weights_in,
)
from tests.sources.test_lora import ONE

SCHEDULER = "scheduler/scheduler_config.json"
V, TURBO = "v_prediction", {"modelspec.architecture": "stable-diffusion-xl-turbo-v1"}


@pytest.fixture(scope="module")
def original(tiny):
    return functools.cache(lambda family: original_checkpoint(tiny(family)))


@pytest.fixture
def open_file(tiny, original, tmp_path):
    def open_file(metadata=None, markers=None, source=None, name="model", family="sdxl-base", **fields):
        file = save(original(family) | (markers or {}), tmp_path / f"{name}.safetensors", metadata)
        return opened({"path": file, "config": tiny(family), **(source or {})}, **fields)

    return open_file


def loaded_scheduler(checkpoint, steps=None):
    scheduler = getattr(diffusers, checkpoint.index["scheduler"][1]).from_config(scheduler_of(checkpoint))
    scheduler.set_timesteps(steps or checkpoint.sampling.steps or 20)
    return scheduler


def workflow(**inputs):
    nodes = {
        "1": ("CheckpointLoaderSimple", {}),
        "2": ("ModelSamplingDiscrete", {"model": ["1", 0], **inputs}),
        "3": ("ModelSamplingDiscrete", {"model": ["1", 0], "sampling": "x0"}),
        "4": ("ModelMergeSimple", {"model1": ["2", 0], "model2": ["3", 0]}),
        "5": ("CheckpointSave", {"model": ["4", 0]}),
    }
    prompt = {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}
    return {"prompt": json.dumps(prompt), "modelspec.predict_key": "epsilon"}


@pytest.mark.parametrize(
    ("metadata", "prediction", "zero_snr"),
    [
        ({"modelspec.predict_key": "v"}, V, False),
        ({"modelspec.prediction_type": "V"}, V, False),
        ({"modelspec.predict_key": "v", "modelspec.prediction_type": "v-zsnr"}, V, True),
        ({"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, V, True),
        ({"ss_v_parameterization": "False", "ss_zero_terminal_snr": "False"}, "epsilon", False),
        ({"ss_base_model_version": "sd_v2_v"}, V, False),
        (workflow(sampling=V, zsnr=True), V, True),
        (workflow(sampling="eps", zsnr=False), "epsilon", False),
        ({"prompt": "[1, {"}, "epsilon", False),
    ],
)
def test_metadata_gives_the_noise_schedule(open_file, metadata, prediction, zero_snr):
    scheduler = loaded_scheduler(open_file(metadata))
    assert scheduler.config.prediction_type == prediction
    assert (scheduler.alphas_cumprod[-1] < 1e-6, scheduler.timesteps[0] == 999) == (zero_snr, zero_snr)


def test_a_schedule_table_that_ends_at_zero_means_zero_snr(open_file):
    for rescaled in (True, False):
        table = diffusers.DDIMScheduler.from_config(
            models._SCHEDULE, rescale_betas_zero_snr=rescaled
        ).alphas_cumprod
        checkpoint = open_file(markers={"v_pred": torch.ones(0), "alphas_cumprod": table.half()})
        assert loaded_scheduler(checkpoint).config.rescale_betas_zero_snr == rescaled


@pytest.mark.parametrize(
    ("metadata", "message", "remedy"),
    [
        ({"modelspec.prediction_type": "flow"}, "prediction type is flow", {"prediction_type": V}),
        (
            {"modelspec.prediction_type": "epsilon", "modelspec.predict_key": "v"},
            "epsilon and v_pred",
            {"prediction_type": V},
        ),
        ({"ss_zero_terminal_snr": "True"}, "needs v-prediction", {"zero_terminal_snr": False}),
    ],
)
def test_unclear_metadata_is_refused_until_the_recipe_decides(open_file, metadata, message, remedy):
    with pytest.raises(SourceError, match=message):
        open_file(metadata)
    config = loaded_scheduler(open_file(metadata, source=remedy)).config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == (
        remedy.get("prediction_type", "epsilon"),
        False,
    )


def test_the_recipe_overrules_metadata_and_not_tensors(tiny, open_file):
    checkpoint = open_file({"modelspec.predict_key": "v"}, source={"prediction_type": "epsilon"})
    assert loaded_scheduler(checkpoint).config.prediction_type == "epsilon"
    assert "overrules" in checkpoint.notes[0]
    with pytest.raises(SourceError, match="it has a ztsnr tensor"):
        open_file(
            markers=dict.fromkeys(("v_pred", "ztsnr"), torch.ones(0)), source={"zero_terminal_snr": False}
        )
    settings = {"steps": 30, "guidance": 6, "spacing": "leading"}
    checkpoint = open_file(TURBO, scheduler="dpm++", sampling=settings)
    assert checkpoint.sampling.given() == settings
    assert loaded_scheduler(checkpoint, 1).timesteps[0] < 999


def test_a_folder_that_was_converted_as_epsilon_can_be_overruled(tiny, tmp_path):
    folder = copy_of(tiny("sd15"), tmp_path)
    edit_json(folder / "scheduler/scheduler_config.json", prediction_type="epsilon")
    scheduler = loaded_scheduler(opened({"path": folder, "prediction_type": V, "zero_terminal_snr": True}))
    assert (type(scheduler).__name__, scheduler.alphas_cumprod[-1]) == ("DDIMScheduler", 0)


@pytest.mark.parametrize(
    ("given", "class_name", "timesteps", "guidance"),
    [
        ({"metadata": TURBO}, "EulerAncestralDiscrete", [999], 0),
        ({"metadata": TURBO, "scheduler": "ddim"}, "DDIM", [999], 0),
        ({"name": "sd_xl_turbo_1.0_fp16"}, "EulerAncestralDiscrete", [999], 0),
        ({"name": "sdxl_lightning_4step"}, "EulerDiscrete", [999, 749, 499, 249], 0),
        ({"metadata": {"modelspec.title": "SDXL-Lightning 2step"}}, "EulerDiscrete", [999, 499], 0),
        ({"name": "dmd2_sdxl_4step_unet_fp16"}, "LCM", [999, 749, 499, 249], 0),
        ({"name": "mix_dmd2_2step"}, "LCM", [999, 499], 0),
        ({"name": "pcm_sdxl_smallcfg_2step_converted"}, "DDIM", [999, 499], 0),
        ({"name": "Hyper-SDXL-1step-lora"}, "TCD", [999], 0),
        ({"name": "lcm_sdxl_lora"}, "LCM", [999, 759, 499, 259], 1),
        ({"scheduler": "lcm"}, "LCM", [999, 759, 499, 259], 1),
        ({"metadata": workflow(sampling="lcm")}, "LCM", [999, 759, 499, 259], 1),
        (
            {"markers": {"model.diffusion_model.time_embed.cond_proj.weight": torch.ones(32, 16)}},
            "LCM",
            [999, 759, 499, 259],
            None,
        ),
    ],
)
def test_distilled_models_get_their_makers_settings(open_file, given, class_name, timesteps, guidance):
    checkpoint = open_file(**given)
    scheduler = loaded_scheduler(checkpoint)
    assert (type(scheduler).__name__, scheduler.timesteps.tolist()) == (f"{class_name}Scheduler", timesteps)
    stored = json.loads(checkpoint.files["sampling.json"])
    assert (stored["steps"], stored.get("guidance")) == (len(timesteps), guidance)


def test_a_one_step_lightning_file_predicts_the_picture(open_file):
    assert loaded_scheduler(open_file(name="sdxl_lightning_1step_x0")).config.prediction_type == "sample"


@pytest.mark.parametrize(
    "name", ["lightning_bolt_v2", "turbo_car", "dreamshaper_sdxl_turbo_mix", "hyperreal_8step", "4step"]
)
def test_a_name_that_only_resembles_a_makers_decides_nothing(name):
    assert presets.named_by_makers(f"{name}.safetensors") is None


def test_a_turbo_folder_keeps_its_scheduler_and_draws_at_512(tmp_path):
    folder = models.make_pipeline("sdxl-base", tmp_path / "sdxl-turbo", unet={"sample_size": 128})
    edit_json(folder / "scheduler/scheduler_config.json", timestep_spacing="trailing")
    checkpoint = opened(folder)
    assert checkpoint.index["scheduler"][1] == "EulerDiscreteScheduler"
    assert json.loads(checkpoint.files["sampling.json"]) == {"steps": 1, "guidance": 0, "size": [512, 512]}


@pytest.mark.parametrize(("scale", "steps"), [(1, 4), (0.2, None)])
def test_a_distilling_lora_changes_the_settings_at_full_strength(tiny, tmp_path, scale, steps):
    (tmp_path / "lcm-lora-sdv1-5").mkdir()
    lora = save(ONE, tmp_path / "lcm-lora-sdv1-5/pytorch_lora_weights.safetensors")
    assert opened(tiny("sd15"), loras=[{"path": lora, "scale": scale}]).sampling.steps == steps


def test_a_lora_for_v_prediction_needs_the_recipe_to_decide(tiny, tmp_path):
    loras = [{"path": save(ONE, tmp_path / "a.safetensors", {"ss_v_parameterization": "True"})}]
    with pytest.raises(SourceError, match="was trained with v_prediction"):
        opened(tiny("sd15"), loras=loras)
    assert (
        scheduler_of(opened({"path": tiny("sd15"), "prediction_type": V}, loras=loras))["prediction_type"]
        == V
    )


def test_playgrounds_markers_give_its_schedule_and_latents(tiny, open_file):
    markers = {"edm_mean": torch.arange(4.0).reshape(1, 4, 1, 1), "edm_std": torch.full((1, 4, 1, 1), 8.0)}
    for fields in ({}, {"vae": {"path": tiny("sdxl-refiner") / "vae"}}):
        checkpoint = open_file(markers=markers, **fields)
        expected = diffusers.EDMDPMSolverMultistepScheduler()
        expected.set_timesteps(50)
        assert torch.equal(loaded_scheduler(checkpoint).sigmas, expected.sigmas)
        assert (type(loaded_scheduler(checkpoint)), checkpoint.sampling.guidance) == (type(expected), 3)
        vae = checkpoint.networks["vae"].config
        assert (vae["latents_mean"], vae["latents_std"], vae["scaling_factor"]) == (
            [0, 1, 2, 3],
            [8] * 4,
            0.5,
        )
    with pytest.raises(SourceError, match="edm_std is missing"):
        open_file(markers={"edm_mean": markers["edm_mean"]})
    with pytest.raises(SourceError, match="EDM noise schedule"):
        open_file(markers=markers, scheduler="euler-a")


def test_cosxls_markers_give_its_schedule(open_file):
    markers = {"edm_vpred.sigma_max": torch.tensor(120.0), "edm_vpred.sigma_min": torch.tensor(0.002)}
    scheduler = loaded_scheduler(open_file(markers=markers))
    assert (type(scheduler).__name__, scheduler.config.prediction_type) == ("EDMEulerScheduler", V)
    assert (scheduler.sigmas[0], scheduler.config.sigma_data) == (pytest.approx(120), 1)


@pytest.mark.parametrize(
    ("family", "clip_skip", "layers"), [("sd15", None, 2), ("sd15", 1, 3), ("sd21", None, 3)]
)
def test_the_clip_skip_of_training_is_built_in_for_sd1(open_file, family, clip_skip, layers):
    checkpoint = open_file({"modelspec.encoder_layer": "2"}, family=family, clip_skip=clip_skip)
    assert checkpoint.networks["text_encoder"].config["num_hidden_layers"] == layers


@pytest.mark.parametrize("beside", ["link", "target"])
def test_files_beside_a_checkpoint_or_a_link_to_it(tiny, original, tmp_path, beside):
    (tmp_path / "store").mkdir()
    target, link = save(original("sd15"), tmp_path / "store/blob.safetensors"), tmp_path / "mix.safetensors"
    link.symlink_to(target)
    named = link if beside == "link" else target
    named.with_suffix(".yaml").write_text(
        "model:\n  params:\n    linear_end: 0.02\n    parameterization: v\n"
    )
    save(original_vae(tiny("sd21") / "vae"), named.with_suffix(".vae.pt"))
    checkpoint = opened({"path": link, "config": tiny("sd15")})
    assert (scheduler_of(checkpoint)["prediction_type"], scheduler_of(checkpoint)["beta_end"]) == (V, 0.02)
    assert_holds(
        checkpoint.networks["vae"], {n: t.numpy() for n, t in weights_in(tiny("sd21") / "vae").items()}
    )


@pytest.mark.parametrize(
    "text",
    [
        "model: {params: {parameterization: v}}",
        "# parameterization: eps\nscaling_config:\n  target: "
        "sgm.modules.diffusionmodules.denoiser_scaling.VScaling",
    ],
)
def test_other_forms_of_the_yaml_beside_a_file(open_file, tmp_path, text):
    (tmp_path / "model.yaml").write_text(text)
    assert scheduler_of(open_file())["prediction_type"] == V


def test_a_config_that_the_recipe_names_counts_before_metadata(tiny, open_file, tmp_path):
    config = copy_of(tiny("sdxl-base"), tmp_path)
    edit_json(config / SCHEDULER, prediction_type=V, rescale_betas_zero_snr=True)
    assert (
        scheduler_of(open_file({"modelspec.predict_key": "epsilon"}, source={"config": config}))[
            "prediction_type"
        ]
        == V
    )
    with pytest.raises(SourceError, match="needs v-prediction"):
        open_file(source={"config": config, "prediction_type": "epsilon"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "dmd2_sdxl_1step_unet_fp16"}, "timestep of its own"),
        ({"name": "Hyper-SDXL-1step-Unet"}, "timestep of its own"),
        ({"name": "playground-v2.5-pruned"}, "lacks the tensors"),
        (
            {"metadata": {"prompt": workflow()["prompt"].replace("Discrete", "ContinuousEDM")}},
            "lacks the tensors",
        ),
    ],
)
def test_a_model_that_cannot_be_sampled_as_it_says_is_refused_until_the_recipe_decides(
    open_file, given, message
):
    with pytest.raises(SourceError, match=message):
        open_file(**given)
    assert open_file(**given, scheduler="ddim").index["scheduler"][1] == "DDIMScheduler"


def test_a_distilling_lora_drops_the_sources_karras_sigmas(tiny, tmp_path):
    folder = copy_of(tiny("sd15"), tmp_path)
    edit_json(folder / "model_index.json", scheduler=["diffusers", "DPMSolverMultistepScheduler"])
    edit_json(folder / SCHEDULER, use_karras_sigmas=True, timestep_spacing="trailing")
    checkpoint = opened(folder, loras=[{"path": save(ONE, tmp_path / "sd_lightning_4step_lora.safetensors")}])
    assert loaded_scheduler(checkpoint).timesteps.tolist() == [999, 749, 499, 249]


def test_a_loras_markers_count_as_its_metadata_does(tiny, tmp_path):
    markers = dict.fromkeys(("v_pred", "ztsnr"), torch.ones(0))
    loras = [{"path": save(ONE | markers, tmp_path / "a.safetensors")}]
    with pytest.raises(SourceError, match="was trained with zero terminal SNR"):
        opened({"path": tiny("sd15"), "prediction_type": V}, loras=loras)
    checkpoint = opened({"path": tiny("sd15"), "prediction_type": V, "zero_terminal_snr": True}, loras=loras)
    assert loaded_scheduler(checkpoint).alphas_cumprod[-1] == 0


@pytest.mark.parametrize("inside", ["", "unet", f"unet/{models.DIFFUSERS_WEIGHTS}"])
def test_a_unet_brings_the_name_and_scheduler_of_its_pipeline(tiny, open_file, tmp_path, inside):
    folder = shutil.copytree(
        tiny("sdxl-base"), tmp_path / "models--stabilityai--sdxl-turbo/snapshots" / ("a" * 40)
    )
    edit_json(folder / SCHEDULER, timestep_spacing="trailing", beta_end=0.02)
    markers = dict.fromkeys(("v_pred", "ztsnr"), torch.ones(0))
    checkpoint = open_file(markers=markers, unet={"path": folder / inside})
    theirs = diffusers.EulerDiscreteScheduler.from_pretrained(folder / "scheduler")
    ours = loaded_scheduler(checkpoint)
    assert torch.equal(ours.alphas_cumprod, theirs.alphas_cumprod)
    assert (ours.config.prediction_type, ours.timesteps.tolist()) == ("epsilon", [999])
    before = pinning.pin(recipe_of(tiny("sdxl-base"), unet={"path": folder / inside}))
    edit_json(folder / SCHEDULER, beta_end=0.03)
    assert pinning.pin(recipe_of(tiny("sdxl-base"), unet={"path": folder / inside})) != before


def test_the_defaults_of_a_latent_consistency_pipeline_go_with_its_unet(tiny, tmp_path):
    folder = models.make_pipeline("sd15", tmp_path / "a", unet={"time_cond_proj_dim": 16})
    edit_json(folder / "model_index.json", _class_name="LatentConsistencyModelPipeline")
    assert opened(tiny("sd15"), unet={"path": folder}).sampling.guidance == 8.5
    assert opened(folder, unet={"path": tiny("sd15")}).sampling.given() == {}


def test_a_unet_from_a_partly_downloaded_pipeline_says_nothing(tiny, tmp_path):
    folder = copy_of(tiny("sd15"), tmp_path)
    shutil.rmtree(folder / "scheduler")
    swapped = opened(tiny("sd15"), unet={"path": folder / "unet"})
    assert scheduler_of(swapped) == scheduler_of(opened(tiny("sd15")))


def test_what_the_source_says_of_its_own_unet_goes_with_it(tiny, open_file, tmp_path):
    def predicted(name, **source):
        unet = {"path": save(weights_in(tiny("sdxl-base") / "unet"), tmp_path / f"{name}.safetensors")}
        markers = dict.fromkeys(("v_pred", "ztsnr"), torch.ones(0))
        config = loaded_scheduler(open_file(markers=markers, unet=unet, source=source)).config
        return config.prediction_type, config.rescale_betas_zero_snr

    with pytest.raises(SourceError, match="v_prediction or epsilon"):
        predicted("noob_vpred_dmd2_4step")
    assert predicted("noob_vpred_dmd2_4step", prediction_type=V) == (V, True)
    official = {"prediction_type": "epsilon", "zero_terminal_snr": False}
    assert predicted("sdxl_lightning_4step_unet", **official) == ("epsilon", False)
    assert predicted("tuned") == (V, True)
    assert predicted("tuned", prediction_type="epsilon", zero_terminal_snr=False) == ("epsilon", False)
    assert open_file(TURBO, unet={"path": tiny("sdxl-base")}).sampling.given() == {}


@pytest.mark.parametrize("family", ["sd15", "sdxl-base"])
def test_karras_steps_whose_first_two_timesteps_are_equal_are_all_taken(tiny, tmp_path, family):
    source = {"path": str(tiny(family)), "prediction_type": V, "zero_terminal_snr": True}
    ours = publisher.load_pipeline(build(tmp_path, source, scheduler="DPM++ 2M Karras", safety_checker=False))
    theirs = (
        torch_pipeline(tiny(family), safety_checker=None)
        if family == "sd15"
        else torch_pipeline(tiny(family))
    )

    class FromTheFirst(diffusers.DPMSolverMultistepScheduler):
        begin_index = _begin_index = property(lambda self: 0, lambda self, value: None)

    theirs.scheduler = FromTheFirst.from_config(ours.scheduler.config)
    pictures = [draw(each, num_inference_steps=30)[0] for each in (ours, theirs)]
    assert theirs.scheduler.timesteps[:2].tolist() == [999, 999]
    assert psnr(*pictures) > SAME_IN_FP32


@pytest.mark.parametrize("name", ["HyperRealism", "hyper_realism_v3", "myHyperDetailed", "turbo_car"])
def test_a_name_about_the_pictures_suggests_no_settings(name):
    assert presets.suggested_by_name(f"{name}.safetensors", zero_snr=False) is None
