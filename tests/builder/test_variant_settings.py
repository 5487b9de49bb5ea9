"""What a variant may set for itself: its components, its files' size and its inputs' types."""

import json
import shutil

import diffusers
import numpy as np
import pytest

import publisher
from publisher import events
from publisher.artifact.manifest import Port
from publisher.errors import BuildError, PublisherError
from publisher.recipe.loader import load_recipe
from publisher.runtime.graph_runner import GraphRunner
from tests.building import build, graph_of, manifest_of, write_recipe
from tests.drawing import SAME_IN_FP32, draw, psnr, torch_pipeline

IR = {"target": "openvino", "format": "openvino"}


@pytest.mark.parametrize(
    "setting",
    [{"safety_checker": False}, {"components": ["unet", "vae_decoder"]}, {"shard_size": "1MB"}],
    ids=lambda setting: next(iter(setting)),
)
def test_a_variants_setting_gives_what_the_recipes_does_and_leaves_the_others_alone(tiny, setting, tmp_path):
    recipe = write_recipe(tmp_path, tiny("sd15"), {"own": setting, "plain": {}})
    own, plain = map(manifest_of, publisher.build(recipe, tmp_path / "out", check="none").values())
    of_recipe = manifest_of(build(tmp_path / "recipe", tiny("sd15"), check="none", **setting))
    assert (own["files"], own["left_out"]) == (of_recipe["files"], of_recipe["left_out"])
    assert plain["files"] == manifest_of(build(tmp_path / "plain", tiny("sd15"), check="none"))["files"]
    assert own["files"] != plain["files"]
    assert plain["variant"].keys().isdisjoint(setting)


def test_a_variant_may_have_what_the_recipe_leaves_out(tiny, tmp_path):
    variants = {"more": {"components": ["safety_checker", "unet"], "safety_checker": True}, "usual": {}}
    recipe = write_recipe(tmp_path, tiny("sd15"), variants, components=["vae"], safety_checker=False)
    built = publisher.build(recipe, tmp_path / "out", check="none")
    assert {tag: sorted(manifest_of(folder)["components"]) for tag, folder in built.items()} == {
        "more": ["safety_checker", "unet"],
        "usual": ["vae_decoder", "vae_encoder"],
    }


def test_a_variant_without_the_controlnets_or_t5_passes_its_checks(tiny, controlnet, tmp_path):
    variants = {"plain": {"components": ["text_encoder", "unet", "vae"]}, "all": {}}
    recipe = write_recipe(
        tmp_path, tiny("sd15"), variants, controlnets={"canny": {"path": str(controlnet("sd15"))}}
    )
    plain = manifest_of(publisher.build(recipe, tmp_path / "out", variants=["plain"])["plain"])
    assert plain["drawing"] and not any("control" in path for path in plain["files"])
    variants["plain"] = {"components": ["text_encoder", "text_encoder_2", "transformer", "vae"]}
    recipe = write_recipe(tmp_path, tiny("sd35-medium"), variants)
    plain = manifest_of(publisher.build(recipe, tmp_path / "sd35", variants=["plain"])["plain"])
    assert plain["drawing"] and plain["left_out"] == ["text_encoder_3"]


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"components": ["safety_checker"], "safety_checker": False}, "lists `safety_checker`, which is set"),
        ({"components": ["unet", "controlnets"]}, "lists `controlnets`, and the recipe has none"),
    ],
)
def test_contradictions_are_refused(tiny, variant, message, tmp_path):
    with pytest.raises(PublisherError, match=message):
        load_recipe(write_recipe(tmp_path, tiny("sd15"), {"v": variant}))


def test_a_browsers_files_stay_under_its_limit(tiny, tmp_path):
    web = {"target": "webgpu"}
    variants = {
        "cpu": {},
        "web": web,
        "large": web | {"shard_size": "3GB"},
        "small": web | {"shard_size": "1GB"},
    }
    recipe = load_recipe(write_recipe(tmp_path, tiny("sd15"), variants))
    sizes = [recipe.shard_size_of(recipe.variants[tag]) / 10**9 for tag in variants]
    assert sizes == [20, 2, 2, 1]


@pytest.mark.parametrize("variant", [{"int64_inputs": True}, IR], ids=["onnx", "ir"])
def test_a_graph_with_int64_timesteps_is_still_given_their_fractions(tiny, variant, tmp_path):
    artifact = build(tmp_path, tiny("sd15"), variant, safety_checker=False)
    ports = [port for each in manifest_of(artifact)["components"].values() for port in each["inputs"]]
    assert {port["name"] for port in ports if port["dtype"] == "int64"} == {"input_ids", "timestep"}
    if variant is not IR:
        assert graph_of(artifact, "unet").graph.input[1].type.tensor_type.elem_type == 7
    theirs = torch_pipeline(tiny("sd15"), safety_checker=None)
    # The middle one of three is 499.5.
    theirs.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        theirs.scheduler.config, timestep_spacing="linspace"
    )
    ours = publisher.load_pipeline(artifact, scheduler="euler", spacing="linspace")
    assert psnr(draw(ours)[0], draw(theirs)[0]) > SAME_IN_FP32


def test_a_graph_that_cannot_be_given_fractions_says_so_once():
    runner = GraphRunner("unet", [Port(name="timestep", dtype="int64", shape=(1,))], lambda: dict)
    seen = []
    with events.listening(seen.append):
        for timestep in (999.0, 499.5, 0.5):
            runner({"timestep": np.array([timestep], np.float32)})
            assert len(seen) == (timestep != 999)
    assert "lose their fractions" in str(seen[0])


def test_noise_levels_are_never_made_whole(tiny, tmp_path):
    source = shutil.copytree(tiny("sdxl-base"), tmp_path / "source")
    (source / "scheduler/scheduler_config.json").write_text(json.dumps({"_class_name": "EDMEulerScheduler"}))
    index = json.loads((source / "model_index.json").read_text()) | {
        "scheduler": ["diffusers", "EDMEulerScheduler"]
    }
    (source / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(BuildError, match="timesteps are noise levels"):
        build(tmp_path, source, {"int64_inputs": True}, check="none")
    unet = manifest_of(build(tmp_path, source, IR, check="none", components=["unet"]))["components"]["unet"]
    assert unet["inputs"][1] == {"name": "timestep", "dtype": "float32", "shape": ["steps"]}
