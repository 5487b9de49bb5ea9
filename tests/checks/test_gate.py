"""The gate must fail on what is wrong: each test breaks one thing."""

import dataclasses

import numpy as np
import onnx
import pytest

import publisher
from publisher.builder import variant_build, widening
from publisher.checks import gate
from publisher.checks.headroom import ACTIVATION_LIMIT, ShortOfHeadroom
from publisher.checks.runs import EmulatedGraph
from publisher.errors import CheckError, PublisherError
from publisher.networks.autoencoder_kl import residual_divisor
from publisher.targets.providers import TARGETS
from tests import models
from tests.building import build, changed_copy, graph_of, manifest_of, write_recipe

UNET_FILE = f"unet/{models.DIFFUSERS_WEIGHTS}"


def extent(folder, name):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    tensor = next(tensor for tensor in graph.initializer if name in tensor.name)
    place = {entry.key: entry.value for entry in tensor.external_data}
    return slice(int(place["offset"]), int(place["offset"]) + int(place["length"]))


def swap(data, folder):
    first, second = (extent(folder, f"mid_block.resnets.{n}.conv2.weight") for n in (0, 1))
    data[first], data[second] = data[second], data[first]


def truncate(data, folder):
    del data[len(data) // 2 :]


def flip_an_exponent(data, folder):
    data[extent(folder, "conv_in.weight").start + 3] ^= 0x40


def fill_with_nan(data, folder):
    place = extent(folder, "conv_out.weight")
    data[place] = b"\xff" * (place.stop - place.start)


def damage_what_is_written(monkeypatch, damage):
    write_graphs = variant_build.write_graphs

    def write_and_damage(model, weights, tensors, folder, *rest):
        files = write_graphs(model, weights, tensors, folder, *rest)
        data = bytearray((folder / "weights.pb").read_bytes())
        damage(data, folder)
        (folder / "weights.pb").write_bytes(data)
        return files

    monkeypatch.setattr(variant_build, "write_graphs", write_and_damage)


@pytest.mark.parametrize(
    "variant", [{"precision": "fp32"}, {"precision": "fp16", "target": "directml"}], ids=str
)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap, "differs from the source"),
        (truncate, "truncated"),
        (flip_an_exponent, "differs|not finite"),
        (fill_with_nan, "not finite"),
    ],
)
def test_damaged_weights_fail(tiny, tmp_path, monkeypatch, variant, damage, message):
    damage_what_is_written(monkeypatch, damage)
    with pytest.raises(CheckError, match=message):
        build(tmp_path, tiny("sd15"), variant, components=["unet"], rebuild=True)
    assert not (tmp_path / "out/v").exists()


def test_a_failed_check_publishes_nothing_and_poisons_no_later_run(tiny, tmp_path, monkeypatch, empty_cache):
    recipe = write_recipe(tmp_path, tiny("vae"), {"v": {"precision": "fp32"}})
    with monkeypatch.context() as patch:
        damage_what_is_written(patch, swap)
        with pytest.raises(PublisherError, match="differs from the source"):
            publisher.publish([recipe], to=tmp_path / "registry")
    with pytest.raises(PublisherError):
        publisher.pull("tiny:v", source=tmp_path / "registry", output=tmp_path / "pulled")
    publisher.publish([recipe], to=tmp_path / "registry")
    pulled = publisher.pull("tiny:v", source=tmp_path / "registry", output=tmp_path / "pulled")
    assert manifest_of(pulled)["components"]["vae_decoder"]["check"]["relative_error"] < 1e-5


def test_the_safety_checkers_weights_are_checked_though_its_flags_do_not_move(tiny, tmp_path, monkeypatch):
    def blank_the_concepts(data, folder):
        place = extent(folder, "concept_embeds.")
        data[place] = np.ones((place.stop - place.start) // 4, np.float32).tobytes()

    damage_what_is_written(monkeypatch, blank_the_concepts)
    with pytest.raises(CheckError, match="concept_margins differs"):
        build(tmp_path, tiny("sd15"), components=["safety_checker"], rebuild=True)


def test_levels(tiny, tmp_path):
    def cases(level):
        artifact = build(tmp_path, tiny("sd15"), check=level, components=["unet"])
        check = manifest_of(artifact)["components"]["unet"]["check"]
        return check and check["cases"]

    quick = ["batch 3, 9x11 latents, 77 tokens", "batch 2, 16x8 latents, 154 tokens"]
    assert (cases("none"), cases("quick")) == (None, quick)
    assert cases("full") == [*quick, "batch 1, 8x8 latents, 77 tokens"]


def test_a_provider_that_does_not_start_fails_the_check(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(
        TARGETS, "generic", dataclasses.replace(TARGETS["generic"], provider="AbsentExecutionProvider")
    )
    monkeypatch.setattr(gate, "is_available", lambda target: True)
    with pytest.raises(CheckError, match="AbsentExecutionProvider"):
        build(tmp_path, tiny("vae"), {"target": "generic"}, rebuild=True)


def test_emulation_rounds_as_fp16_does_and_sees_past_an_overflow(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float16[2] x, float16[2] y) => (float16[2] back, float16[2] again)
        <float16[2] sum, float16[2] big> {
            [a] sum = Add(x, y)
            [b] back = Sub(sum, x)
            [c] big = Mul(x, x)
            [d] again = Add(big, big)
        }""")
    for node in model.graph.node:
        node.name += "/"
    onnx.save(model, tmp_path / "model.onnx")
    graph = EmulatedGraph(tmp_path / "model.onnx")
    outputs = graph({"x": np.float32([2048, -4]), "y": np.float32([0.5, 0.5])})
    assert outputs["back"].tolist() == [0, 0.5]
    assert graph.peaks == {"a": 2048.5, "b": 0.5, "c": 2048**2, "d": 2 * 65504}


def test_a_unet_short_of_headroom_is_made_safe_and_the_card_says_how(tiny, tmp_path):
    def amplify(tensors):
        tensors["mid_block.resnets.0.conv2.weight"] *= 1e5

    source = changed_copy(tiny("sd15"), tmp_path / "source", UNET_FILE, amplify)
    artifact = build(tmp_path, source, {"precision": "fp16", "target": "cuda"}, components=["unet"])
    unet = manifest_of(artifact)["components"]["unet"]
    assert unet["check"]["peak_activation"] < ACTIVATION_LIMIT
    (safeguard,) = unet["safeguards"]
    assert "mid_block.resnets.0" in safeguard and "down_blocks" not in safeguard
    assert "Kept in fp32 because activations reached" in (artifact / "README.md").read_text("utf-8")
    kernels = [tensor for tensor in graph_of(artifact, "unet").graph.initializer if len(tensor.dims) == 4]
    assert {tensor.data_type for tensor in kernels if tensor.name.startswith("down_blocks")} == {
        onnx.TensorProto.FLOAT16
    }


def plain_cast(monkeypatch):
    monkeypatch.setattr(residual_divisor, "_divisor", lambda *arguments: 1)
    monkeypatch.setattr(widening, "_widen", lambda spec, modules: spec)


def test_rescaling_saves_a_vae_that_a_plain_cast_would_not(tiny, tmp_path, monkeypatch):
    def amplify(tensors):
        for name, tensor in tensors.items():
            tensor *= 3e4 if name.endswith("conv2.weight") else 1

    source = changed_copy(tiny("vae"), tmp_path / "source", models.DIFFUSERS_WEIGHTS, amplify)
    variant = {"precision": "fp16", "target": "cuda"}
    for component in manifest_of(build(tmp_path, source, variant))["components"].values():
        assert "divided by 128" in str(component["safeguards"]) and "because" not in str(
            component["safeguards"]
        )
    plain_cast(monkeypatch)
    with pytest.raises(ShortOfHeadroom, match="pictures would come out black"):
        build(tmp_path, source, variant)


@pytest.mark.slow
def test_the_real_sdxl_vae_in_fp16(tmp_path, monkeypatch):
    import skimage.data
    from diffusers import AutoencoderKL
    from huggingface_hub import snapshot_download
    from PIL import Image
    from torch import no_grad, tensor

    revision = "6f5909a7e596173e25d4e97b07fd19cdf9611c76"
    source = snapshot_download(
        "stabilityai/sdxl-vae", revision=revision, allow_patterns=["config.json", models.DIFFUSERS_WEIGHTS]
    )
    variant = {"precision": "fp16", "target": "cuda"}
    artifact = build(tmp_path, source, variant)
    assert sum(file["size"] for file in manifest_of(artifact)["files"].values()) < 0.51 * 334.6e6

    photograph = (
        np.float32(Image.fromarray(skimage.data.astronaut()).resize((256, 256))).transpose(2, 0, 1)[None]
        / 127.5
        - 1
    )
    encoder, decoder = (
        EmulatedGraph(artifact / half / "model.onnx") for half in ("vae_encoder", "vae_decoder")
    )
    ours = decoder({"latent_sample": encoder({"sample": photograph})["latent_sample"]})["sample"]
    with no_grad():
        expected = AutoencoderKL.from_pretrained(source)(tensor(photograph)).sample.numpy()
    assert gate.psnr(ours, expected) >= 50
    assert max(*encoder.peaks.values(), *decoder.peaks.values()) < ACTIVATION_LIMIT

    plain_cast(monkeypatch)
    with pytest.raises(ShortOfHeadroom):
        build(tmp_path, source, variant)
