"""The checks draw with the whole pipeline, so a wrong small file blocks a release at any precision."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import publisher
from publisher import events
from publisher.builder import bundling, samples
from publisher.checks import built_model
from publisher.errors import CheckError, PublisherError
from publisher.precisions import PRECISIONS
from tests.building import build, changed_copy, manifest_of, write_recipe
from tests.drawing import SAME_IN_FP32, draw, psnr, snippets, torch_pipeline
from tests.sources.support import copy_of, edit_json

SCHEDULER = "scheduler/scheduler_config.json"


def with_fields(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.fixture
def spoil(monkeypatch):
    """Change one small file on its way into the artifact, as a fault of ours would."""

    def spoil(path, change):
        write, configure = bundling.pipeline_files, bundling.component_config
        if path == "vae":
            monkeypatch.setattr(bundling, "component_config", lambda *given: change(configure(*given)))
        else:
            monkeypatch.setattr(
                bundling,
                "pipeline_files",
                lambda *given: (files := write(*given)) | {path: change(files[path])},
            )

    return spoil


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (SCHEDULER, with_fields(timestep_spacing="trailing"), "another timestep"),
        (SCHEDULER, with_fields(prediction_type="v_prediction"), "unet is given another sample"),
        (SCHEDULER, with_fields(beta_end=0.01201), "another (sample|latent_sample)"),
        (SCHEDULER, with_fields(beta_schedule="none"), "cannot make a EulerDiscreteScheduler"),
        (
            "tokenizer_2/special_tokens_map.json",
            with_fields(pad_token="<|endoftext|>"),
            "The tokenizer differs",
        ),
        ("tokenizer/merges.txt", lambda data: b"#version: 0.2\n", "The tokenizer differs"),
        ("tokenizer/vocab.json", lambda data: b"<html>", "cannot be loaded"),
        ("model_index.json", with_fields(force_zeros_for_empty_prompt=False), "input_ids"),
        ("sampling.json", with_fields(guidance=4.01), "another sample"),
        ("vae", with_fields(scaling_factor=0.18215), "vae_decoder is given another latent_sample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_small_file_fails(tiny, tmp_path, spoil, precision, path, change, message):
    spoil(path, change)
    with pytest.raises(CheckError, match=f"The pipeline failed its check.*{message}"):
        build(tmp_path, tiny("sdxl-base"), {"precision": precision}, sampling={"guidance": 4})
    assert not (tmp_path / "out/v").exists()


@pytest.mark.parametrize(
    ("family", "path", "change", "message"),
    [
        ("flux1-dev", SCHEDULER, with_fields(max_shift=1.2), "in 28 steps, its scheduler"),
        ("flux1-dev", "sampling.json", with_fields(guidance=3.6), "another guidance"),
        ("z-image-turbo", SCHEDULER, with_fields(shift=1), "in 8 steps, its scheduler"),
        (
            "z-image-turbo",
            "tokenizer/tokenizer_config.json",
            lambda data: data.replace(b"bot", b"you"),
            "The tokenizer differs",
        ),
        ("z-image-turbo", "vae", with_fields(shift_factor=0), "vae_decoder is given another latent_sample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_small_file_of_a_transformer_fails(tiny, tmp_path, spoil, family, path, change, message):
    spoil(path, change)
    with pytest.raises(CheckError, match=f"The pipeline failed its check.*{message}"):
        build(tmp_path, tiny(family))


def test_a_transformers_sample_has_its_familys_steps_and_prompt_length(tiny, tmp_path):
    artifact = build(tmp_path, tiny("flux1-schnell"), samples={"prompt": "a cat", "size": "96x64", "seed": 7})
    (sample,) = manifest_of(artifact)["samples"]
    call = {"num_inference_steps": 4, "max_sequence_length": 256, "width": 96, "height": 64}
    (expected,) = draw(torch_pipeline(tiny("flux1-schnell")), prompt="a cat", **call)
    for side in ("picture", "reference"):
        with Image.open(artifact / sample[side]) as picture:
            assert psnr(picture, expected) > SAME_IN_FP32


def test_a_scheduler_that_differs_only_in_many_steps_fails(tiny, tmp_path, spoil):
    spoil(SCHEDULER, with_fields(solver_order=3))
    with pytest.raises(CheckError, match="in 50 steps, its scheduler"):
        build(tmp_path, tiny("sdxl-base"), scheduler="dpm++")


def test_settings_that_cannot_run_fail_and_nothing_is_released(tiny, tmp_path):
    recipe = write_recipe(tmp_path, tiny("sd15"), {"v": {}}, scheduler="lcm", sampling={"steps": 60})
    with pytest.raises(PublisherError, match="cannot take 60 steps"):
        publisher.publish([recipe], to=tmp_path / "registry")
    with pytest.raises(PublisherError):
        publisher.pull("tiny:v", source=tmp_path / "registry")


def spoil_the_decoder(monkeypatch, brief):
    """Only where the whole pipeline runs it."""
    open_graph = built_model.BuiltModel.open_graph

    def opened(model, name, traces):
        graph = open_graph(model, name, traces)
        if name != "vae_decoder" or model.brief != brief:
            return graph
        return lambda inputs: {"sample": graph(inputs)["sample"][:, ::-1]}

    monkeypatch.setattr(built_model.BuiltModel, "open_graph", opened)


@pytest.mark.parametrize(
    ("brief", "message"), [(True, "dB from diffusers'"), (False, "Sample 1 failed its check")]
)
def test_a_picture_or_a_sample_that_misses_fails(tiny, tmp_path, monkeypatch, brief, message):
    spoil_the_decoder(monkeypatch, brief)
    with pytest.raises(CheckError, match=message):
        build(
            tmp_path, tiny("sd21"), {"precision": "fp16"}, rebuild=True, samples={"prompt": "a", "steps": 2}
        )


def test_a_flagged_picture_is_compared_all_the_same(tiny, tmp_path):
    source = changed_copy(
        tiny("sd15"),
        tmp_path / "strict",
        "safety_checker/model.safetensors",
        lambda t: t["concept_embeds_weights"].fill(-1),
    )
    manifest = manifest_of(build(tmp_path, source, samples={"steps": 2}))
    assert manifest["drawing"]["psnr"] > PRECISIONS["fp32"].least_psnr and manifest["samples"] == []


def steps_of(action):
    seen = []
    with events.listening(seen.append):
        action()
    return {event.step.label.split()[0] for event in seen if isinstance(event, events.Started)}


def test_a_verdict_is_reused_only_while_all_that_it_depended_on_is_the_same(
    tiny, tmp_path, monkeypatch, empty_cache
):
    source = copy_of(tiny("sd21"), tmp_path)

    def work(**options):
        return steps_of(lambda: build(tmp_path, source, **options)) & {"Running", "Checking", "Drawing"}

    everything = {"Running", "Checking", "Drawing"}
    assert (work(), work()) == (everything, set())
    assert work(rebuild=True) == everything
    assert work(sampling={"guidance": 2}) == {"Drawing"}
    edit_json(source / "tokenizer/special_tokens_map.json", pad_token="<|endoftext|>")
    assert work() == everything
    monkeypatch.setattr(onnxruntime, "__version__", "9.0")
    assert work() == {"Checking", "Drawing"}


def test_rebuild_trusts_no_reference(tiny, tmp_path, empty_cache):
    build(tmp_path, tiny("vae"))
    for file in (empty_cache / "references").glob("*.npz"):
        with np.load(file) as stored:
            arrays = {name: stored[name] * (2 if name[0] == "o" else 1) for name in stored}
        np.savez(file, **arrays)
    build(tmp_path, tiny("vae"), rebuild=True)
    assert manifest_of(tmp_path / "out/v")["components"]["vae_decoder"]["check"]["relative_error"] < 1e-5


def test_the_settings_reach_the_samples_and_the_cards_snippets(tiny, tmp_path, monkeypatch):
    negative = 'fog"\n```\n' + "the cat " * 50
    sampling = {
        "steps": 3,
        "guidance": 2.5,
        "negative_prompt": negative,
        "size": "72x64",
        "spacing": "trailing",
    }
    artifact = build(tmp_path, tiny("sd21"), sampling=sampling, samples={"prompt": "a lighthouse at dusk"})
    (record,) = manifest_of(artifact)["samples"]
    assert record["sample"]["steps"] == 3 != samples.USUAL_STEPS
    card = (artifact / "README.md").read_text("utf-8")
    assert "| Sampling | ddim (DDIMScheduler), trailing timesteps, 3 steps, guidance 2.5, 72x64 |" in card
    (_, command), (_, python) = snippets(card, "With publisher")
    arguments = f"steps=3, guidance_scale=2.5, negative_prompt={json.dumps(negative)}, width=72, height=64)"
    assert "--steps 3 --guidance 2.5" in command and arguments in snippets(card, "With optimum")[0][1]

    monkeypatch.chdir(tmp_path)
    artifact.rename("model")
    namespace = {"seeded": torch.Generator().manual_seed(0)}
    exec(python.replace("height=64)", "height=64, generator=seeded)"), namespace)
    with Image.open("picture.png") as ours, Image.open(f"model/{record['picture']}") as sample:
        assert ours.tobytes() == sample.tobytes()
