"""Configs and tokenizers as people have them: repaired where the meaning is plain, and otherwise named."""

import json
import shutil

import pytest
import transformers

import publisher
from publisher.errors import SourceError
from tests import models
from tests.building import build
from tests.drawing import SAME_IN_FP32, draw, psnr, torch_pipeline
from tests.sources.support import copy_of, edit_json, opened, scheduler_of

INDEX, SCHEDULER, UNET = "model_index.json", "scheduler/scheduler_config.json", "unet/config.json"
CLIP, VAE, TOKENIZER = "text_encoder/config.json", "vae/config.json", "tokenizer/tokenizer_config.json"


@pytest.fixture
def folder(tiny, tmp_path):
    return copy_of(tiny("sd15"), tmp_path)


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        (CLIP, "hidden_size", "32"),
        (CLIP, "num_attention_heads", 5),
        (CLIP, "hidden_act", "quikgelu"),
        (CLIP, "max_position_embeddings", 10**12),
        (CLIP, "num_hidden_layers", 10**6),
        (CLIP, "vocab_size", 100),
        (CLIP, "layer_norm_eps", -1),
        (UNET, "transformer_layers_per_block", 10**6),
        (UNET, "transformer_layers_per_block", 64),
        (UNET, "attention_head_dim", 7),
        (UNET, "attention_head_dim", 0),
        (UNET, "norm_num_groups", 5),
        (UNET, "down_block_types", ["DownBlock2D"]),
        (UNET, "up_block_types", ["Up", "Up", "Up"]),
        (UNET, "sample_size", 10**6),
        (UNET, "norm_eps", float("nan")),
        (UNET, "upcast_attention", "false"),
        (UNET, "num_class_embeds", 10),
        (VAE, "scaling_factor", 0),
        (VAE, "latents_mean", [0, 0]),
        (VAE, "block_out_channels", []),
        (SCHEDULER, "beta_schedule", "quadratic"),
        (SCHEDULER, "beta_end", 12),
        (SCHEDULER, "num_train_timesteps", 10**10),
        (SCHEDULER, "prediction_type", "flow"),
        (SCHEDULER, "trained_betas", [0.1]),
        (TOKENIZER, "model_max_length", "77"),
        (TOKENIZER, "added_tokens_decoder", {"x": 1}),
        ("tokenizer/special_tokens_map.json", "pad_token", "<pad>"),
        ("safety_checker/config.json", "vision_config", {"patch_size": 0}),
        ("feature_extractor/preprocessor_config.json", "image_std", [0, 0, 0]),
        ("feature_extractor/preprocessor_config.json", "crop_size", {"hieght": 32}),
        (CLIP, "id2label", ["a"]),
        (UNET, "flip_sin_to_cos", None),
        (VAE, "use_quant_conv", None),
        (TOKENIZER, "extra_special_tokens", 1),
        (TOKENIZER, "truncation_side", "end"),
        (INDEX, "vae", "AutoencoderKL"),
        (INDEX, "_class_name", "StableDiffusionXLPipeline"),
        (UNET, "cross_attention_dim", 48),
        (VAE, "latent_channels", 16),
        (TOKENIZER, "model_max_length", 20),
        (TOKENIZER, "added_tokens_decoder", {"5": {"content": "zzz"}}),
    ],
    ids=str,
)
def test_a_wrong_value_gets_one_line_with_its_file_and_field(folder, file, field, value):
    edit_json(folder / file, **{field: value})
    if value == 64:
        edit_json(folder / file, layers_per_block=2)
    with pytest.raises(SourceError) as refusal:
        opened(folder)
    assert f"{folder / file} has a wrong {field}" in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("merges", "message"),
    [
        (lambda lines: [], "incomplete: no merge makes 5"),
        (lambda lines: lines[:-1], "incomplete: no merge makes 1"),
        (lambda lines: ["<html>404 not found</html>"], "is damaged"),
        (lambda lines: [*lines, "x y"], "is damaged"),
    ],
)
def test_damaged_merges_are_refused(folder, merges, message):
    file = folder / "tokenizer/merges.txt"
    file.write_text("\n".join(merges(file.read_text().splitlines())))
    with pytest.raises(SourceError, match=f"merges.txt.*{message}"):
        opened(folder)


REPAIRS = {
    "endless tokenizer": (TOKENIZER, {"model_max_length": int(1e30)}),
    "unlisted tokenizer": (INDEX, {"tokenizer": [None, None]}),
    "unlisted networks": (INDEX, {"text_encoder": [None, None], "vae": None}),
    "unlisted feature extractor": (INDEX, {"feature_extractor": [None, None]}),
    "Flax": (
        INDEX,
        {"scheduler": ["diffusers", "FlaxPNDMScheduler"], "_class_name": "FlaxStableDiffusionPipeline"},
    ),
    "dash for an underscore": (SCHEDULER, {"beta_schedule": "scaled-linear"}),
    "community class": (INDEX, {"_class_name": "StableDiffusionLongPromptWeightingPipeline"}),
    "community module": (INDEX, {"_class_name": ["my_pipeline", "MyPipeline"], "_module": "my_pipeline"}),
    "whole number with a point": (SCHEDULER, {"steps_offset": 1.0}),
    "old steps_offset": (SCHEDULER, {"steps_offset": 0}),
    "token with no weights": (TOKENIZER, {"added_tokens_decoder": {"900": {"content": "<lost>"}}}),
}


@pytest.mark.parametrize("case", REPAIRS)
def test_a_plain_slip_gives_the_clean_folders_files(tiny, folder, case):
    file, changes = REPAIRS[case]
    edit_json(folder / file, **changes)
    repaired, clean = opened(folder), opened(tiny("sd15"))
    differing = [name for name, data in clean.files.items() if repaired.files[name] != data]
    assert differing == ([TOKENIZER] if case == "token with no weights" else [])
    assert b"<lost>" not in b"".join(repaired.files.values())
    assert {name: value for name, value in repaired.index.items() if name != "_module"} == clean.index


def test_a_misspelt_prediction_type_and_another_classs_solver_are_repaired(folder):
    edit_json(folder / INDEX, scheduler=["diffusers", "DPMSolverMultistepScheduler"])
    edit_json(folder / SCHEDULER, prediction_type="v-prediction", algorithm_type="deis", solver_type="logrho")
    config = scheduler_of(opened(folder))
    assert [config[key] for key in ("prediction_type", "algorithm_type", "solver_type")] == [
        "v_prediction",
        "dpmsolver++",
        "midpoint",
    ]


def test_the_artifact_has_the_repairs_that_diffusers_makes_on_loading(folder, tmp_path):
    edit_json(folder / INDEX, scheduler=["diffusers", "DDIMScheduler"])
    models.write_json(
        folder / SCHEDULER, {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    )
    edit_json(folder / UNET, _diffusers_version="0.2.2", sample_size=32)
    artifact, theirs = build(tmp_path, folder), torch_pipeline(folder)
    scheduler, unet = (json.loads((artifact / file).read_bytes()) for file in (SCHEDULER, UNET))
    assert (scheduler["steps_offset"], scheduler["clip_sample"], unet["sample_size"]) == (1, False, 64)
    assert (theirs.scheduler.config.steps_offset, theirs.scheduler.config.clip_sample) == (1, False)
    assert theirs.unet.config.sample_size == 64


def test_a_safety_checker_without_its_feature_extractor_is_refused(folder):
    shutil.rmtree(folder / "feature_extractor")
    with pytest.raises(SourceError, match="lacks its feature_extractor/preprocessor_config"):
        opened(folder)


def test_a_folder_saved_without_a_text_encoder_says_so_when_it_is_to_draw(folder, tmp_path):
    edit_json(folder / INDEX, text_encoder=[None, None])
    shutil.rmtree(folder / "text_encoder")
    with pytest.raises(publisher.PublisherError, match="it lacks text_encoder"):
        publisher.load_pipeline(build(tmp_path, folder))


def test_a_scheduler_that_needs_four_steps_is_checked_with_four(folder, tmp_path):
    edit_json(folder / SCHEDULER, skip_prk_steps=False)
    drawing = json.loads((build(tmp_path, folder) / "manifest.json").read_bytes())["drawing"]
    assert drawing["steps"] == 4 and drawing["psnr"] > SAME_IN_FP32


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        (INDEX, "_class_name", "LatentConsistencyModelPipeline"),
        ("text_encoder_2/config.json", "eos_token_id", 7),
        ("tokenizer_2/tokenizer_config.json", "model_max_length", 75),
    ],
)
def test_parts_of_sdxl_that_do_not_fit_are_named(tiny, tmp_path, file, field, value):
    folder = copy_of(tiny("sdxl-base"), tmp_path)
    edit_json(folder / file, **{field: value})
    with pytest.raises(SourceError, match=f"{file} has a wrong {field}"):
        opened(folder)


def test_fields_that_say_nothing_of_the_model_change_nothing(tiny, folder, tmp_path):
    edit_json(folder / CLIP, return_dict=False, output_attentions=True)
    edit_json(folder / UNET, _diffusers_version="x")
    edit_json(folder / SCHEDULER, prediction_type=None, sigma_min=0)
    edit_json(folder / TOKENIZER, pad_token=None)
    ours = publisher.load_pipeline(build(tmp_path, folder))
    assert psnr(draw(ours)[0], draw(torch_pipeline(tiny("sd15")))[0]) > SAME_IN_FP32


def test_whole_floats_and_null_tokens_are_repaired_for_the_checks_too(tiny, folder, tmp_path):
    edit_json(folder / SCHEDULER, num_train_timesteps=1000.0, steps_offset=1.0)
    for name in ("tokenizer_config", "special_tokens_map"):
        file = folder / f"tokenizer/{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token": None, "unk_token": None}))
    ours = publisher.load_pipeline(build(tmp_path, folder))
    assert psnr(draw(ours)[0], draw(torch_pipeline(tiny("sd15")))[0]) > SAME_IN_FP32


def test_a_latent_consistency_folder_draws_as_its_own_pipeline_does(tmp_path):
    folder = models.make_pipeline(
        "sd15", tmp_path / "a", unet={"time_cond_proj_dim": 16}, safety_checker=False
    )
    edit_json(
        folder / INDEX, _class_name="LatentConsistencyModelPipeline", scheduler=["diffusers", "LCMScheduler"]
    )
    ours, theirs = publisher.load_pipeline(build(tmp_path, folder)), torch_pipeline(folder)
    assert (
        psnr(draw(ours, num_inference_steps=None)[0], draw(theirs, num_inference_steps=4)[0]) > SAME_IN_FP32
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "_class_name": "StableDiffusionControlNetPipeline",
                "controlnet": ["diffusers", "ControlNetModel"],
            },
            "whose controlnet",
        ),
        ({"_class_name": "StableDiffusionUpscalePipeline"}, "is a StableDiffusionUpscalePipeline"),
        ({"scheduler": ["diffusers", "IPNDMScheduler"]}, "IPNDMScheduler is not supported"),
    ],
)
def test_a_pipeline_that_does_another_job_is_refused(folder, changes, message):
    edit_json(folder / INDEX, **changes)
    with pytest.raises(SourceError, match=message):
        opened(folder)


def test_the_newer_of_two_saved_paddings_counts_as_in_transformers(tiny, tmp_path):
    folder = copy_of(tiny("sd21"), tmp_path)
    edit_json(folder / TOKENIZER, added_tokens_decoder={})
    theirs = transformers.CLIPTokenizer.from_pretrained(folder / "tokenizer")
    files = opened(folder).files
    shutil.rmtree(folder / "tokenizer")
    (folder / "tokenizer").mkdir()
    for name in filter(lambda name: name.startswith("tokenizer/"), files):
        (folder / name).write_bytes(files[name])
    assert transformers.CLIPTokenizer.from_pretrained(folder / "tokenizer").pad_token == theirs.pad_token
    assert json.loads(files["tokenizer/special_tokens_map.json"])["pad_token"] == theirs.pad_token
