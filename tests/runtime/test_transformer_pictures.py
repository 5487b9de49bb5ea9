"""`generate` and `load_pipeline` with the transformer families, against diffusers' own pipelines."""

import functools
import json
import shutil
import weakref

import pytest
import torch

import publisher
from publisher import events
from publisher.artifact.tasks import task_obstacle
from publisher.errors import PublisherError
from publisher.families.known import FAMILIES
from publisher.generator import open_model
from publisher.runtime.drawing import Request
from publisher.runtime.generation import generate
from publisher.runtime.image_files import picture_of
from publisher.runtime.models import Model
from publisher.runtime.pipelines import Choices
from publisher.runtime.profiling import Profile
from tests.drawing import PROMPT, SAME_IN_FP32, built, draw, mask, photo, psnr, torch_pipeline, write_recipe

KLEIN, Z_IMAGE, SCHNELL, DEV, SD35 = (
    "flux2-klein-4b",
    "z-image-turbo",
    "flux1-schnell",
    "flux1-dev",
    "sd35-medium",
)
SIZE = {"width": 96, "height": 64}
# What each family's card gives diffusers.
CARDS = {
    KLEIN: {"num_inference_steps": 4, "guidance_scale": 1},
    Z_IMAGE: {"num_inference_steps": 8, "guidance_scale": 0},
    SCHNELL: {"num_inference_steps": 4, "guidance_scale": 0, "max_sequence_length": 256},
    DEV: {"num_inference_steps": 28, "guidance_scale": 3.5},
    SD35: {"num_inference_steps": 40, "guidance_scale": 4.5},
}


@functools.cache
def theirs(source, task="text-to-image"):
    return torch_pipeline(source, FAMILIES[source.name].architecture.pipelines.by_task[task])


def pictures(folder, choices=Choices(), **request):  # noqa: B008 (frozen)
    """The pictures as the pipeline gives them, and the notices."""
    heard = []
    with events.listening(heard.append):
        request = Request(**{"prompt": PROMPT, "seeds": (7,), "size": (96, 64)} | request)
        drawn = generate(open_model(folder), request, choices)
    notices = [event.text for event in heard if isinstance(event, events.Notice)]
    return [picture_of(picture.pixels) for picture in drawn], notices


@pytest.mark.parametrize("family", CARDS)
def test_a_recipe_without_settings_gets_those_of_the_card(tiny, family):
    (picture,), notices = pictures(built(tiny(family)))
    assert psnr(picture, draw(theirs(tiny(family)), **CARDS[family], **SIZE)[0]) > SAME_IN_FP32
    assert notices == []


@pytest.mark.parametrize("task", ["image-to-image", "inpainting"])
@pytest.mark.parametrize("family", [KLEIN, Z_IMAGE, DEV, SD35])
def test_each_picture_of_a_batch_from_an_image_is_that_of_its_seed(tiny, family, task):
    given = {"image": photo(96, 64)}
    given |= {} if (family, task) == (KLEIN, "image-to-image") else {"strength": 0.6}
    masked = mask(96, 64) if task == "inpainting" else None
    ours, _ = pictures(built(tiny(family)), seeds=(7, 8), size=None, steps=3, mask=masked, **given)
    given |= CARDS[family] | SIZE | {"num_inference_steps": 3} | ({"mask_image": masked} if masked else {})
    for seed, picture in zip((7, 8), ours, strict=True):
        assert psnr(picture, draw(theirs(tiny(family), task), seed, **given)[0]) > SAME_IN_FP32


def test_a_reference_keeps_its_shape_beside_a_result_of_another(tiny):
    (picture,), notices = pictures(built(tiny(KLEIN)), image=photo(64, 80))
    (expected,) = draw(theirs(tiny(KLEIN)), image=photo(64, 80), **CARDS[KLEIN], **SIZE)
    assert psnr(picture, expected) > SAME_IN_FP32 and notices == []


@pytest.mark.parametrize(
    ("family", "guided"),
    [
        (Z_IMAGE, {"guidance_scale": 0.5, "negative_prompt": ["blurry " * 9, "dog"]}),
        (DEV, {"guidance_scale": 2, "true_cfg_scale": 3, "negative_prompt": ["blurry", "dog"]}),
        (SD35, {"negative_prompt": ["blurry", "dog"], "guidance_scale": 3, "clip_skip": 1}),
    ],
)
def test_several_prompts_with_negative_ones(tiny, family, guided):
    prompts = [PROMPT, "cat"]
    ours = draw(publisher.load_pipeline(built(tiny(family))), prompt=prompts, **guided, **SIZE)
    assert prompts == [PROMPT, "cat"]
    copies = json.loads(json.dumps({"prompt": prompts, **guided}))
    for picture, expected in zip(ours, draw(theirs(tiny(family)), **copies, **SIZE), strict=True):
        assert psnr(picture, expected) > SAME_IN_FP32


@pytest.mark.parametrize("family", [Z_IMAGE, SCHNELL])
def test_fixed_shapes_draw_any_number_of_pictures_and_pass_the_drawing_check(tiny, family, tmp_path):
    recipe = write_recipe(tmp_path / "r.yaml", tiny(family), {"v": {"size": "96x64", "batch": 2}})
    folder = publisher.build(recipe, tmp_path)["v"]
    assert open_model(folder).manifest.drawing.psnr > SAME_IN_FP32
    ours, _ = pictures(folder, seeds=(5, 6, 7), size=None, steps=2)
    (expected,) = draw(theirs(tiny(family)), **CARDS[family] | {"num_inference_steps": 2}, **SIZE)
    assert psnr(ours[2], expected) > SAME_IN_FP32


def test_a_fixed_size_has_no_room_for_a_reference(tiny):
    free = open_model(built(tiny(KLEIN))).manifest
    fixed = free.model_copy(update={"variant": free.variant.model_copy(update={"size": (96, 64)})})
    assert task_obstacle(free, "image-to-image") is task_obstacle(fixed, "text-to-image") is None
    assert "fixed size leaves no room" in task_obstacle(fixed, "image-to-image")


def test_stable_diffusion_3_draws_without_t5(tiny, tmp_path):
    components = ["text_encoder", "text_encoder_2", "transformer", "vae"]
    recipe = write_recipe(tmp_path / "r.yaml", tiny(SD35), {"v": {}}, components=components)
    folder = publisher.build(recipe, tmp_path)["v"]
    assert open_model(folder).manifest.drawing.psnr > SAME_IN_FP32
    without = torch_pipeline(tiny(SD35), text_encoder_3=None, tokenizer_3=None)
    (picture,), _ = pictures(folder, steps=3, negative_prompt="dog")
    assert psnr(picture, draw(without, guidance_scale=4.5, negative_prompt="dog", **SIZE)[0]) > SAME_IN_FP32


def test_an_undistilled_klein_is_guided_and_keeps_its_pipelines_settings(tiny, tmp_path):
    source = shutil.copytree(tiny(KLEIN), tmp_path / KLEIN)
    index = json.loads((source / "model_index.json").read_text()) | {"is_distilled": False}
    (source / "model_index.json").write_text(json.dumps(index))
    assert publisher.load_pipeline(built(source)).sampling.steps is None
    (picture,), notices = pictures(built(source), steps=3, negative_prompt="dog")
    assert psnr(picture, draw(theirs(source), **SIZE)[0]) > SAME_IN_FP32
    assert notices == ["The negative prompt has no effect, because this model's pipeline takes none."]


def test_other_sigmas(tiny):
    (picture,), _ = pictures(built(tiny(DEV)), Choices("euler", sigmas="karras"), steps=3)
    own = theirs(tiny(DEV)).scheduler
    karras = torch_pipeline(tiny(DEV), scheduler=type(own).from_config(own.config, use_karras_sigmas=True))
    assert psnr(picture, draw(karras, **SIZE)[0]) > SAME_IN_FP32


@pytest.fixture
def loads(monkeypatch):
    """For each graph that is opened, its name and those of the graphs that are then still in memory."""
    seen, alive, open_graph = [], weakref.WeakValueDictionary(), Model.open_graph

    def watched(self, name, traces):
        seen.append((name, *alive))
        graph = alive[name] = open_graph(self, name, traces)
        return graph

    monkeypatch.setattr(Model, "open_graph", watched)
    return seen


@pytest.mark.parametrize("way", ["generate", "profile", "load_pipeline"])
def test_each_network_is_loaded_once_and_alone(tiny, loads, way):
    folder, profile = built(tiny(SD35)), Profile([], []) if way == "profile" else None
    order = ["text_encoder", "text_encoder_2", "text_encoder_3", "transformer", "vae_decoder"]
    if way == "load_pipeline":
        draw(publisher.load_pipeline(folder), negative_prompt="dog", **SIZE)
    else:
        generate(open_model(folder), Request(PROMPT, (7,), "dog", steps=2), profile=profile)
    assert loads == [(name,) for name in order]
    if profile:
        assert {row.component for row in profile.operators} == set(order)


def test_keep_loaded_loads_nothing_for_a_second_picture(tiny, loads):
    pipeline = publisher.load_pipeline(built(tiny(KLEIN)), keep_loaded=True)
    assert draw(pipeline, **SIZE) == draw(pipeline, **SIZE)
    assert [name for name, *_ in loads] == ["text_encoder", "transformer", "vae_decoder"]


def test_padding_that_the_pipeline_drops_is_not_encoded(tiny):
    pipeline, lengths = publisher.load_pipeline(built(tiny(Z_IMAGE))), []
    runner = pipeline.text_encoder.graph("text_encoder")
    graph = runner.graph
    runner.graph = lambda inputs: (lengths.append(inputs["input_ids"].shape[1]), graph(inputs))[1]
    (states,), _ = pipeline.encode_prompt(PROMPT, do_classifier_free_guidance=False)
    (expected,), _ = theirs(tiny(Z_IMAGE)).encode_prompt(PROMPT, do_classifier_free_guidance=False)
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)
    assert lengths == [len(expected)]


@pytest.mark.parametrize(
    ("family", "request_", "notice"),
    [
        (KLEIN, {"prompt": "x" * 600}, "reads only the first 512 of its 61"),
        (SCHNELL, {"prompt": "x" * 300}, "reads only the first 256 of its 302"),
        (KLEIN, {"guidance": 4}, "--guidance has no effect"),
        (SCHNELL, {"guidance": 4}, "--guidance has no effect"),
        (DEV, {"guidance": 4, "negative_prompt": "dog"}, "negative prompt has no effect"),
        (Z_IMAGE, {"guidance": 1, "negative_prompt": "dog"}, None),
        (DEV, {"guidance": 4}, None),
        (SCHNELL, {"image": photo(), "strength": 0.8}, "skips none of the 2 steps"),
        (SCHNELL, {"image": photo(72, 64), "size": None}, "resized to 64x64"),
    ],
)
def test_what_is_cut_or_ignored_is_said(tiny, family, request_, notice):
    _, notices = pictures(built(tiny(family)), steps=2, **request_)
    assert any(notice in text for text in notices) if notice else notices == []


@pytest.mark.parametrize(
    ("family", "request_", "message"),
    [
        (KLEIN, {"size": (88, 64)}, "multiples of 16, and the width is 88"),
        (SD35, {"size": (64, 784)}, "at most 768 pixels a side"),
        (KLEIN, {"image": photo(), "strength": 0.5}, "takes no --strength"),
        (DEV, {"choices": Choices(weighted=True)}, "leave out --weighted"),
        (SD35, {"choices": Choices("dpm++")}, "flow matching.*Choose from: euler"),
        (Z_IMAGE, {"choices": Choices(spacing="leading")}, "no leading spacing"),
    ],
)
def test_what_cannot_be_drawn_is_refused_before_a_graph_is_loaded(tiny, loads, family, request_, message):
    with pytest.raises(PublisherError, match=message):
        pictures(built(tiny(family)), **request_)
    assert loads == []


def test_a_pipeline_refuses_arguments_that_its_graphs_would_ignore(tiny):
    with pytest.raises(PublisherError, match="no input for: skip_layers"):
        arguments = {"skip_guidance_layers": [0], "skip_layer_guidance_stop": 1}
        draw(publisher.load_pipeline(built(tiny(SD35))), **arguments)
    with pytest.raises(PublisherError, match="does not give hidden state 29"):
        draw(publisher.load_pipeline(built(tiny(KLEIN))), text_encoder_out_layers=(9, 18, 29), **SIZE)
