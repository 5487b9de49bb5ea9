"""`webgpu` variants in Chromium, through the example page and the card's snippet."""

import base64
import io
import json
import math
import os
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import save_file

import publisher
from publisher.checks.gate import relative_error
from tests import models
from tests.building import build, write_recipe
from tests.drawing import PROMPT, SAME_IN_FP16, STEPS, built, draw, psnr, snippets, torch_pipeline

pytestmark = pytest.mark.slow
WEBGPU = {"target": "webgpu"}
WIDTH, HEIGHT, SEED = 56, 40, 7
# In dB. A browser's sines and cosines need be right to only four digits.
SAME_IN_A_BROWSER = 60


def submit(page, **fields):
    """What the page says in the end."""
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))
    page.click("button")
    page.wait_for_selector("button:enabled")
    return page.inner_text("output")


def drawn(page, guidance, **fields):
    settings = {"prompt": PROMPT, "size": f"{WIDTH}x{HEIGHT}", "steps": STEPS, "seed": SEED}
    assert submit(page, **settings | fields, guidance=guidance) == "Done"
    address = page.evaluate("document.querySelector('canvas').toDataURL()")
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB")


@pytest.fixture
def in_torch(page, monkeypatch):
    """Draws with diffusers, from the page's random numbers."""

    def picture(source, scheduler, guidance, **config):
        shape = (1, 4, HEIGHT // 8, WIDTH // 8)
        script = "async ([seed, count]) => [...(await import('./sampling.js')).noiseFrom(seed)(count)]"
        numbers = page.evaluate(script, [SEED, STEPS * math.prod(shape)])
        noise = iter(torch.tensor(numbers).reshape(STEPS, *shape))
        monkeypatch.setattr(diffusers.schedulers.scheduling_lcm, "randn_tensor", lambda *_, **__: next(noise))
        pipeline = torch_pipeline(source)
        pipeline.scheduler = getattr(diffusers, scheduler).from_config(pipeline.scheduler.config, **config)
        return draw(pipeline, width=WIDTH, height=HEIGHT, guidance_scale=guidance, latents=next(noise))[0]

    return picture


def test_from_the_hub_in_several_files_with_progress(tiny, hub, page, in_torch, tmp_path):
    variants = {"v": WEBGPU | {"shard_size": "2MB", "safety_checker": False}}
    recipe = write_recipe(
        tmp_path, tiny("sd15"), variants, scheduler="euler", sampling={"spacing": "linspace"}
    )
    publisher.publish([recipe], to="hf://acme", check="none", public=True)
    page.evaluate("""() => {
        const [bar, status] = document.querySelectorAll("progress, output");
        window.seen = [];
        new MutationObserver(() => seen.push([status.value, bar.value])).observe(bar, { attributes: true });
    }""")
    picture = drawn(page, 3, address=f"{hub.url}/acme/tiny/tree/v")
    expected = in_torch(tiny("sd15"), "EulerDiscreteScheduler", 3, timestep_spacing="linspace")
    assert psnr(picture, expected) > SAME_IN_A_BROWSER
    seen = dict(page.evaluate("seen"))
    assert seen["Step 2 of 3"] == pytest.approx(2 / 3)
    assert sum(text.startswith("Loading unet/weights-") for text in seen) > 1


@pytest.mark.parametrize(
    ("family", "variant", "spacing"),
    [
        ("sdxl-base", {"size": f"{WIDTH}x{HEIGHT}", "batch": 1}, "leading"),
        ("sd21", {"int64_inputs": True}, "trailing"),
    ],
    ids=["sdxl-fixed", "sd21-int64"],
)
def test_from_a_folder(tiny, family, variant, spacing, page, in_torch, tmp_path):
    folder = build(tmp_path, tiny(family), WEBGPU | variant, check="none", sampling={"spacing": spacing})
    page.set_input_files("[name=folder]", folder)
    expected = in_torch(tiny(family), "EulerDiscreteScheduler", 3, timestep_spacing=spacing)
    assert psnr(drawn(page, 3), expected) > SAME_IN_A_BROWSER


def test_a_latent_consistency_model(page, in_torch, tmp_path):
    source = models.make_pipeline("sd15", tmp_path / "source", unet={"time_cond_proj_dim": 16})
    build(tmp_path, source, WEBGPU, check="none", scheduler="lcm")
    picture = drawn(page, 1.01, address="../out/v")
    assert psnr(picture, in_torch(source, "LCMScheduler", 1.01, clip_sample=False)) > SAME_IN_A_BROWSER


def test_fp16_with_webassembly_in_place_of_the_gpu_which_has_none(tiny, page, in_torch, tmp_path):
    def on_the_cpu(route):
        code = route.fetch().text().replace("[provider]", '["wasm"]')
        route.fulfill(
            body=code.replace('adapter.features.has("shader-f16")', "true"), content_type="text/javascript"
        )

    page.route("**/model.js", on_the_cpu)
    page.reload()
    shutil.copytree(built(tiny("sdxl-base"), **WEBGPU, precision="fp16"), tmp_path / "half")
    assert (
        psnr(drawn(page, 3, address="../half"), in_torch(tiny("sdxl-base"), "EulerDiscreteScheduler", 3))
        > SAME_IN_FP16
    )


def test_the_tokens_are_transformers_own(tiny, page, tmp_path):
    save_file({"emb_params": np.ones((2, 48), np.float32)}, tmp_path / "zork.safetensors")
    fields = {"embeddings": [{"path": "zork.safetensors"}], "components": ["text_encoder"]}
    build(tmp_path, tiny("sd21"), WEBGPU, check="none", **fields)
    theirs = transformers.CLIPTokenizer.from_pretrained(tiny("sd21") / "tokenizer")
    theirs.add_tokens(["zork", "zork_1"])
    script = """async (prompt) => {
        const { tokenize } = await import("./draw.js");
        const { Model, fromAddress } = await import("./model.js");
        return tokenize(await Model.open(fromAddress("../out/v"), () => {}), "", prompt);
    }"""
    for prompt in ("", "The  CAT's 42nd, (photo)!", "a zork cat", "of the cat " * 40):
        spelt = prompt.replace("zork", "zork zork_1")
        expected = theirs(spelt, padding="max_length", max_length=77, truncation=True).input_ids
        assert page.evaluate(script, prompt) == expected, prompt


def test_it_says_why_it_cannot_draw(tiny, page, tmp_path):
    for name, variant in {"half": WEBGPU | {"precision": "fp16"}, "cpu": {}, "web": WEBGPU}.items():
        shutil.copytree(built(tiny("sd15"), **variant), tmp_path / name)
    assert "Choose an fp32 variant" in submit(page, address="../half")
    assert "is for cpu" in submit(page, address="../cpu")
    assert "no manifest.json" in submit(page, address="../")
    assert "1024x1024" in submit(page, address="../web", size="1024x1032")
    weights = tmp_path / "web/text_encoder/weights.pb"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert "text_encoder/weights.pb is damaged" in submit(page, size="64x64")


def test_the_cards_snippet(tiny, hub, page, tmp_path):
    variants = {"v": WEBGPU | {"shard_size": "200kB", "size": 32}}
    publisher.publish(
        [write_recipe(tmp_path, tiny("vae"), variants)], to="hf://acme", check="none", public=True
    )
    ((_, code),) = snippets(hub.read("acme/tiny", "README.md", "v").decode(), "With JavaScript")
    assert len(json.loads(code.partition("externalData: ")[2].partition(".map")[0])) > 1
    with page.expect_console_message(lambda message: message.type == "log") as printed:
        page.add_script_tag(type="module", content=code.replace("https://huggingface.co", hub.url))
    assert printed.value.text == "1x3x32x32"


@pytest.mark.skipif(not os.environ.get("PUBLISHER_TEST_LARGE"), reason="takes minutes on a software adapter")
def test_attention_that_is_too_large_for_one_buffer(page, tmp_path):
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [16],
    }
    config = blocks | {"attention_head_dim": 2, "norm_num_groups": 4}
    source = models.make_pipeline("sd15", tmp_path / "source", unet=config)
    build(tmp_path, source, WEBGPU, check="none", components=["unet"])
    unet, random = diffusers.UNet2DConditionModel.from_pretrained(source / "unet"), torch.manual_seed(0)
    # Unsplit, the scores would take 410 MiB.
    inputs = {
        "sample": torch.randn(2, 4, 72, 72, generator=random),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(2, 77, unet.config.cross_attention_dim, generator=random),
    }
    script = """async (rows) => {
        const { Model, fromAddress } = await import("./model.js");
        const model = await Model.open(fromAddress("../out/v"), () => {});
        const { out_sample } = await model.run("unet", JSON.parse(rows), [72, 72]);
        return JSON.stringify(out_sample.map((row) => [...row]));
    }"""
    rows = {name: tensor.reshape(len(tensor), -1).tolist() for name, tensor in inputs.items()}
    actual = np.array(json.loads(page.evaluate(script, json.dumps(rows))))
    with torch.no_grad():
        assert relative_error(actual, unet(**inputs).sample.flatten(1).numpy()) < 1e-3
