"""ControlNets from a recipe to a picture, against diffusers' own loaders and pipelines."""

import functools
import json
import shutil

import diffusers
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import publisher
from publisher.builder import variant_build
from publisher.cli.main import main
from publisher.errors import CheckError, PublisherError
from publisher.networks.controlnet import stand_in
from tests import models
from tests.building import TARGETS_WITH_OWN_GRAPHS, build, graph_of, manifest_of, write_recipe
from tests.drawing import (
    PROMPT,
    SAME_IN_FP16,
    SAME_IN_FP32,
    STEPS,
    draw,
    mask,
    photo,
    psnr,
    snippets,
    torch_pipeline,
)

SIZE = (88, 72)
EDGES, POSE = photo(*SIZE), photo(*SIZE).rotate(90)


@pytest.fixture(scope="module")
def steered(tiny, controlnet, tmp_path_factory):
    """A checked artifact with two ControlNets, shared between tests."""

    @functools.cache
    def artifact(family):
        nets = {"canny": {"path": str(controlnet(family))}, "pose": {"path": str(controlnet(family, 6))}}
        return build(tmp_path_factory.mktemp("steered"), tiny(family), controlnets=nets, safety_checker=False)

    return artifact


def theirs(source, nets, task=""):
    size = "XL" if "xl" in source.name else ""
    load = diffusers.ControlNetModel.from_pretrained
    controlnet = [load(net) for net in nets] if isinstance(nets, list) else load(nets)
    parts = {} if size else {"safety_checker": None}
    return torch_pipeline(
        source, f"StableDiffusion{size}ControlNet{task}Pipeline", controlnet=controlnet, **parts
    )


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in {
        "edges": EDGES,
        "pose": POSE,
        "photo": photo(*SIZE).rotate(180),
        "mask": mask(*SIZE),
    }.items():
        picture.save(f"{name}.png")

    def generate(model, *arguments, status=0):
        common = ["--prompt", PROMPT, "--steps", STEPS, "--seed", 7, "-o", "out.png"]
        result = CliRunner().invoke(
            main, list(map(str, ["generate", model, *common, *arguments])), catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        if status:
            return result.output
        with Image.open("out.png") as picture:
            picture.load()
        return picture

    return generate


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl-base"])
def test_one_several_and_none_draw_diffusers_pictures(tiny, controlnet, steered, generate, family):
    artifact, nets = steered(family), [controlnet(family), controlnet(family, 6)]
    (one,) = draw(theirs(tiny(family), nets[1]), image=POSE, controlnet_conditioning_scale=0.8)
    assert psnr(generate(artifact, "--control", "pose=pose.png", "--control-scale", 0.8), one) > SAME_IN_FP32

    (both,) = draw(theirs(tiny(family), nets), image=[EDGES, POSE], controlnet_conditioning_scale=[1.0, 0.5])
    options = [
        "--control",
        "canny=edges.png",
        "--control",
        "pose=pose.png",
        "--control-scale",
        1,
        "--control-scale",
        0.5,
    ]
    picture = generate(artifact, *options)
    assert psnr(picture, both) > SAME_IN_FP32
    assert picture.text["controls"] == "canny 1, pose 0.5"

    (plain,) = draw(torch_pipeline(tiny(family)), width=SIZE[0], height=SIZE[1])
    assert psnr(generate(artifact, "--size", "88x72"), plain) > SAME_IN_FP32
    assert max(psnr(one, plain), psnr(one, both)) < 35


@pytest.mark.parametrize("family", ["sd15", "sdxl-base"])
def test_from_a_picture_and_inpainting(tiny, controlnet, steered, generate, family):
    start = {"image": photo(*SIZE).rotate(180), "control_image": EDGES, "controlnet_conditioning_scale": 1.0}
    options = ["--control", "canny=edges.png", "--image", "photo.png", "--strength", 0.7]
    (expected,) = draw(theirs(tiny(family), controlnet(family), "Img2Img"), strength=0.7, **start)
    assert psnr(generate(steered(family), *options), expected) > SAME_IN_FP32

    inpainting = theirs(tiny(family), controlnet(family), "Inpaint")
    (drawn,) = draw(
        inpainting,
        strength=0.7,
        guidance_scale=7.5,
        mask_image=mask(*SIZE),
        width=SIZE[0],
        height=SIZE[1],
        **start,
    )
    expected = np.where(np.asarray(mask(*SIZE))[..., None], drawn, start["image"])
    assert psnr(generate(steered(family), *options, "--mask", "mask.png"), expected) > SAME_IN_FP32


@pytest.mark.parametrize(
    "arguments", [{}, {"guess_mode": True}, {"control_guidance_end": 0.5}, {"num_images_per_prompt": 2}]
)
def test_load_pipeline_takes_diffusers_arguments(tiny, controlnet, steered, arguments):
    ours = publisher.load_pipeline(steered("sd15"), controlnets="canny")
    assert isinstance(ours, diffusers.StableDiffusionControlNetPipeline)
    expected = draw(theirs(tiny("sd15"), controlnet("sd15")), image=EDGES, **arguments)
    assert psnr(draw(ours, image=EDGES, **arguments)[-1], expected[-1]) > SAME_IN_FP32


def test_the_layout_is_onnxstacks_and_the_index_is_the_plain_pipelines(tiny, steered, tmp_path):
    artifact = steered("sdxl-base")
    step = ["sample", "timestep", "encoder_hidden_states", "text_embeds", "time_ids"]
    residuals = [
        *(f"down_block_{at}_additional_residual" for at in range(6)),
        "mid_block_additional_residual",
    ]
    control, unet = (graph_of(artifact, name).graph for name in ("controlnet_canny", "controlnet"))
    assert [port.name for port in control.input] == [*step, "controlnet_cond", "conditioning_scale"]
    assert [port.name for port in control.output] == residuals
    assert [port.name for port in unet.input] == [*step, *residuals]

    files = manifest_of(artifact)["files"]
    plain = manifest_of(build(tmp_path, tiny("sdxl-base"), check="none"))["files"]
    assert {path: entry for path, entry in files.items() if not path.startswith("controlnet")} == plain
    assert files["controlnet/weights.pb"] == files["unet/weights.pb"]


VARIANTS = {
    **{
        name: {"precision": "fp16", "target": name}
        for name in TARGETS_WITH_OWN_GRAPHS
        if name not in ("cpu", "openvino")
    },
    "int8": {"precision": "int8"},
    "ir": {"precision": "fp16", "target": "openvino", "format": "openvino"},
    "fixed": {"precision": "fp16", "target": "directml", "size": "88x72", "batch": 1, "opset": 15},
    "mixed": {"precision": "fp16", "precisions": {"controlnets": "fp32"}, "keep_fp32": ["unet.conv_out"]},
}
QUICK = ("cuda", "int8", "ir")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in VARIANTS]
)
def test_every_target_and_precision_is_checked_and_shares_the_unets_weights(tiny, controlnet, tmp_path, name):
    nets = {"canny": {"path": str(controlnet("sd15"))}}
    manifest = manifest_of(
        build(tmp_path, tiny("sd15"), VARIANTS[name], controlnets=nets, safety_checker=False)
    )
    components, precision = manifest["components"], VARIANTS[name]["precision"]
    assert components["controlnet"]["precision"] == precision
    assert components["controlnet_canny"]["precision"] == ("fp32" if name == "mixed" else precision)
    assert all(
        components[each]["check"]["unrounded_error"] < 1e-4 for each in ("controlnet", "controlnet_canny")
    )
    assert manifest["controlled_drawing"]["psnr"] >= manifest["drawing"]["least_psnr"]
    weights = "openvino_model.bin" if name == "ir" else "weights.pb"
    assert manifest["files"][f"controlnet/{weights}"] == manifest["files"][f"unet/{weights}"]
    if name in ("cuda", "int8"):
        assert components["controlnet_canny"]["fused"]["MultiHeadAttention"] == 6


def test_the_unets_weights_are_stored_and_pulled_once(tiny, controlnet, tmp_path, generate):
    nets = {"canny": {"path": str(controlnet("sd15"))}}
    recipe = write_recipe(tmp_path, tiny("sd15"), {"v": {"precision": "fp16"}}, controlnets=nets)
    publisher.publish([recipe], to=tmp_path / "registry", check="none")
    pulled = CliRunner().invoke(main, ["pull", "tiny:v", "--from", "registry", "-o", "model", "--json"])
    weights = (tmp_path / "model/unet/weights.pb").read_bytes()
    whole = sum(entry["size"] for entry in manifest_of(tmp_path / "model")["files"].values())
    assert json.loads(pulled.stdout)["fetched"] <= whole - len(weights)
    stored = [file for file in (tmp_path / "registry").rglob("*") if file.stat().st_size == len(weights)]
    assert len({file.stat().st_ino for file in stored}) == 1
    (expected,) = draw(theirs(tiny("sd15"), controlnet("sd15")), image=EDGES)
    assert psnr(generate("model", "--control", "canny=edges.png"), expected) > SAME_IN_FP16


@pytest.mark.parametrize(
    "config", [{"global_pool_conditions": True}, {"controlnet_conditioning_channel_order": "bgr"}]
)
def test_pooling_and_channel_order_are_honoured(tiny, controlnet, tmp_path, generate, config):
    net = controlnet("sd15", **config)
    artifact = build(tmp_path, tiny("sd15"), controlnets={"net": {"path": str(net)}}, safety_checker=False)
    (expected,) = draw(theirs(tiny("sd15"), net), image=EDGES)
    assert psnr(generate(artifact, "--control", "net=edges.png"), expected) > SAME_IN_FP32


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--control", "depth=edges.png"], 1, "it has no ControlNet depth. It has: canny, pose"),
        (["--control", "edges.png"], 2, "such as canny=edges.png"),
        (["--control", "canny=absent.png"], 2, "does not exist"),
        (["--control-scale", 0.5], 2, "--control-scale needs --control"),
        (["--control", "canny=edges.png", "--control-scale", 1, "--control-scale", 2], 2, "once for each"),
        (["--control", "canny=edges.png", "-o", "edges.png"], 1, "is an input of this command"),
    ],
)
def test_wrong_options_are_named(steered, generate, arguments, status, message):
    assert message in " ".join(generate(steered("sd15"), *arguments, status=status).split())


def test_an_artifact_without_controlnets_says_so(tiny, tmp_path):
    with pytest.raises(PublisherError, match="Its recipe lists none under `controlnets`"):
        publisher.load_pipeline(build(tmp_path, tiny("sd15"), check="none"), controlnets=["canny"])


def test_a_damaged_controlnet_and_a_wrong_wiring_fail_the_checks(tiny, controlnet, tmp_path, monkeypatch):
    nets = {"canny": {"path": str(controlnet("sd15", 7))}}
    write = variant_build.write_graphs

    def swapping(models, weights, tensors, *rest):
        first, second = "controlnet_down_blocks.0.weight", "controlnet_down_blocks.1.weight"
        return write(
            models, weights, {**tensors, first: tensors[second]} if first in tensors else tensors, *rest
        )

    with (
        monkeypatch.context() as patch,
        pytest.raises(CheckError, match=r"controlnet_canny .* down_block_0_"),
    ):
        patch.setattr(variant_build, "write_graphs", swapping)
        build(tmp_path, tiny("sd15"), controlnets=nets, safety_checker=False)

    forward = stand_in.ControlNet.forward
    monkeypatch.setattr(
        stand_in.ControlNet,
        "forward",
        lambda self, *given, **named: forward(self, *given, **named | {"conditioning_scale": 1.0}),
    )
    with pytest.raises(
        CheckError, match="with its ControlNets: controlnet_canny is given another conditioning_scale"
    ):
        build(tmp_path, tiny("sd15"), controlnets=nets, safety_checker=False)


def test_the_cards_snippets_run(steered, generate, tmp_path):
    shutil.copytree(steered("sd15"), "model")
    EDGES.save("control.png")
    card = (tmp_path / "model/README.md").read_text("utf-8")
    (_, command), (_, code) = snippets(card, "With a ControlNet")
    assert "--control canny=control.png" in command and "ControlNet `pose`" in card
    exec(code.replace("image=control", "image=control, num_inference_steps=2"), {})
    with Image.open("picture.png") as picture:
        assert picture.size == SIZE


def test_a_pooling_controlnet_changes_no_other_whatever_the_order(tiny, controlnet, tmp_path, generate):
    pooling, edges = controlnet("sd15", global_pool_conditions=True), controlnet("sd15", 6)
    nets = {"a": {"path": str(pooling)}, "b": {"path": str(edges)}}
    artifact = build(tmp_path, tiny("sd15"), controlnets=nets, safety_checker=False)
    (expected,) = draw(theirs(tiny("sd15"), [edges, pooling]), image=[EDGES, POSE])
    for first, second in (("a=pose.png", "b=edges.png"), ("b=edges.png", "a=pose.png")):
        assert psnr(generate(artifact, "--control", first, "--control", second), expected) > SAME_IN_FP32


@pytest.mark.parametrize("options", [["--steps", 7], ["--mask", "mask.png"]])
def test_at_scale_0_it_draws_as_without_and_so_has_the_same_defaults(steered, generate, options):
    plain = generate(steered("sdxl-base"), "--image", "photo.png", *options)
    unsteered = ["--control", "canny=edges.png", "--control-scale", 0]
    picture = generate(steered("sdxl-base"), "--image", "photo.png", *options, *unsteered)
    assert psnr(picture, plain) > SAME_IN_FP32
    assert all(picture.text[name] == plain.text[name] for name in ("strength", "guidance"))


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("sd15", {"unet": {"time_cond_proj_dim": 8}}, "draws an LCM only from text"),
        ("sdxl-base", {"vae": {"latents_mean": [1] * 4, "latents_std": [2] * 4}}, "colours would be wrong"),
    ],
)
def test_what_diffusers_cannot_inpaint_with_one_is_refused(controlnet, tmp_path, family, config, message):
    source = models.make_pipeline(family, tmp_path / "source", safety_checker=False, **config)
    artifact = build(tmp_path, source, check="none", controlnets={"a": {"path": str(controlnet(family))}})
    with pytest.raises(PublisherError, match=message):
        publisher.load_pipeline(artifact, task="inpainting", controlnets="a")
