import hashlib
import json

import diffusers
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

from publisher.cli.main import main
from publisher.errors import BuildError, SourceError
from publisher.targets.providers import TARGETS
from tests import models
from tests.building import (
    TARGETS_WITH_OWN_GRAPHS,
    build,
    changed_copy,
    graph_of,
    manifest_of,
    run,
    write_recipe,
)
from tests.models import UNET_FILE


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def test_matches_the_libraries_own_loaders(tiny, tmp_path):
    """The gate reads tensors as the build does, so it could not see a wrong name."""
    source = tiny("sdxl-base")
    artifact = build(tmp_path, source, check="none")

    ids = np.array([[5, 9, len(models.VOCABULARY) - 1, 0, 0]], np.int32)
    encoder = transformers.CLIPTextModelWithProjection.from_pretrained(source / "text_encoder_2")
    expected, actual = (
        encoder(torch.tensor(ids).long(), output_hidden_states=True),
        run(artifact, "text_encoder_2", input_ids=ids),
    )
    assert_close(actual["text_embeds"], expected.text_embeds)
    assert_close(actual["hidden_states.2"], expected.hidden_states[-2])

    inputs = {
        "sample": noise(3, 4, 13, 7),
        "timestep": np.float32([7]),
        "encoder_hidden_states": noise(3, 5, 80),
    }
    added = {"text_embeds": noise(3, 40), "time_ids": noise(3, 6) * 100}
    unet = diffusers.UNet2DConditionModel.from_pretrained(source / "unet")
    expected = unet(
        *map(torch.tensor, inputs.values()), added_cond_kwargs={k: torch.tensor(v) for k, v in added.items()}
    )
    assert_close(run(artifact, "unet", **inputs, **added)["out_sample"], expected.sample)

    vae, picture, latents = (
        diffusers.AutoencoderKL.from_pretrained(source / "vae"),
        noise(2, 3, 24, 40),
        noise(1, 4, 1, 3),
    )
    assert_close(
        run(artifact, "vae_encoder", sample=picture)["latent_sample"],
        vae.encode(torch.tensor(picture)).latent_dist.mean,
    )
    assert_close(
        run(artifact, "vae_decoder", latent_sample=latents)["sample"],
        vae.decode(torch.tensor(latents)).sample,
    )


def test_the_safety_checker_blanks_only_the_flagged_pictures_of_a_batch(tiny, tmp_path):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    pixels, images = noise(5, 3, 32, 32), np.ones((5, 8, 16, 3), np.float32)
    checker = StableDiffusionSafetyChecker.from_pretrained(tiny("sd15") / "safety_checker")
    embeds = checker.visual_projection(checker.vision_model(torch.tensor(pixels))[1]).detach().numpy()

    def forbid_the_second(tensors):
        tensors["concept_embeds"][3] = embeds[1]
        tensors["concept_embeds_weights"][:] = 0.9999
        tensors["special_care_embeds_weights"][:] = 2

    source = changed_copy(
        tiny("sd15"), tmp_path / "source", "safety_checker/model.safetensors", forbid_the_second
    )
    artifact = build(tmp_path, source, components=["safety_checker"])
    result = run(artifact, "safety_checker", clip_input=pixels, images=images)
    assert result["has_nsfw_concepts"].tolist() == [False, True, False, False, False]
    assert result["out_images"].mean((1, 2, 3)).tolist() == [1, 0, 1, 1, 1]


def variant_cases():
    """All of them run; those on one diagonal are in the default group."""
    for row, target in enumerate(TARGETS_WITH_OWN_GRAPHS):
        for column, family in enumerate(models.PIPELINES):
            for precision in ("fp32", "fp16"):
                usual = row % len(models.PIPELINES) == column and precision == "fp16"
                yield pytest.param(family, target, precision, marks=() if usual else pytest.mark.slow)


@pytest.mark.parametrize(("family", "target", "precision"), list(variant_cases()))
def test_every_target_passes_the_gate(tiny, tmp_path, family, target, precision):
    manifest = manifest_of(build(tmp_path, tiny(family), {"target": target, "precision": precision}))
    assert {"unet", "vae_encoder", "vae_decoder"} < manifest["components"].keys()
    for component in manifest["components"].values():
        check = component["check"]
        assert 0 < check["relative_error"] <= {"fp32": 1e-5, "fp16": 5e-3}[precision]
        assert check["provider"] == (TARGETS[target].provider if check["native"] else "CPUExecutionProvider")
        assert (check["peak_activation"] is None) == (precision == "fp32")


@pytest.mark.parametrize(
    "variant",
    [
        {"target": "generic", "opset": 14},
        {"opset": 21},
        {"target": "directml", "precision": "fp16", "size": "88x72", "batch": 2},
        {"target": "directml", "precision": "fp16", "opset": 15, "size": "64x64"},
    ],
    ids=str,
)
def test_opsets_and_fixed_shapes_pass_the_gate(tiny, tmp_path, variant):
    artifact = build(tmp_path, tiny("sd15"), variant)
    for name, component in manifest_of(artifact)["components"].items():
        assert component["check"]["relative_error"] < 5e-3
        assert graph_of(artifact, name).opset_import[0].version == variant.get("opset", 17)


@pytest.mark.parametrize(
    "config",
    [
        {"time_cond_proj_dim": 16, "mid_block_type": None, "center_input_sample": True},
        {"resnet_time_scale_shift": "scale_shift", "act_fn": "mish", "downsample_padding": 0},
        {
            "only_cross_attention": True,
            "mid_block_type": "UNetMidBlock2D",
            "resnet_out_scale_factor": 2.0,
            "conv_in_kernel": 1,
        },
        {"layers_per_block": [1, 2, 1], "time_embedding_act_fn": "gelu", "freq_shift": 1},
        # Real widths, for BiasSplitGelu, BiasAdd and padded heads.
        {"block_out_channels": [320, 32, 32], "attention_head_dim": 2},
    ],
    ids=lambda config: next(iter(config)),
)
def test_other_unets_build_from_their_config(tmp_path, config):
    source = models.make_pipeline("sd15", tmp_path / "source", unet=config, safety_checker=False)
    artifact = build(tmp_path, source, {"target": "cuda", "precision": "fp16"}, components=["unet"])
    assert manifest_of(artifact)["components"]["unet"]["check"]["relative_error"] < 5e-3


def test_precision_by_component_and_module_with_fp32_inputs(tiny, tmp_path):
    variant = {
        "precision": "fp16",
        "fp32_io": True,
        "precisions": {"vae": "fp32"},
        "keep_fp32": ["unet.conv_out"],
    }
    artifact = build(tmp_path, tiny("sd21"), variant, components=["unet", "vae_decoder"])
    components = manifest_of(artifact)["components"]
    assert {port["dtype"] for each in components.values() for port in each["inputs"] + each["outputs"]} == {
        "float32"
    }

    def kernels(component):
        return {
            t.name.split(".weight")[0]: t.data_type
            for t in graph_of(artifact, component).graph.initializer
            if len(t.dims) == 4
        }

    assert [name for name, kind in kernels("unet").items() if kind == 1] == ["conv_out"]
    assert set(kernels("vae_decoder").values()) == {1}


def test_layout(tiny, tmp_path):
    artifact = build(tmp_path, tiny("sd15"), check="none", safety_checker=False)
    index = json.loads((artifact / "model_index.json").read_text())
    assert index["unet"] == index["vae_decoder"] == ["diffusers", "OnnxRuntimeModel"]
    assert index["safety_checker"] == index["feature_extractor"] == [None, None]
    config = json.loads((artifact / "vae_decoder/config.json").read_text())
    assert (config["scaling_factor"], config["force_upcast"]) == (0.18215, False)
    assert {path.name for path in (artifact / "unet").iterdir()} == {
        "model.onnx",
        "weights.pb",
        "config.json",
    }
    assert manifest_of(artifact)["left_out"] == ["safety_checker"]
    for line in (artifact / "SHA256SUMS").read_text().splitlines():
        digest, path = line.split("  ")
        assert hashlib.sha256((artifact / path).read_bytes()).hexdigest() == digest


def test_external_data_is_aligned_and_sharded(tiny, tmp_path):
    artifact = build(tmp_path, tiny("sd15"), components=["unet"], shard_size=2_000_000)
    shards = sorted((artifact / "unet").glob("*.pb"))
    assert [shard.name for shard in shards] == [
        f"weights-{n:05}-of-{len(shards):05}.pb" for n in range(1, len(shards) + 1)
    ]
    assert len(shards) > 1 and all(shard.stat().st_size <= 2_000_000 for shard in shards)
    entries = [
        entry for tensor in graph_of(artifact, "unet").graph.initializer for entry in tensor.external_data
    ]
    assert {int(entry.value) % 4096 for entry in entries if entry.key == "offset"} == {0}


@pytest.mark.parametrize("downsample_padding", [1, 0])
def test_upsampling_on_the_cpu_is_exact_at_the_edges_of_any_size(tmp_path, downsample_padding):
    """A skip connection is twice the image, or a pixel less; without padding, a pixel more."""
    config = {"downsample_padding": downsample_padding}
    source = models.make_pipeline("sd15", tmp_path / "source", unet=config, safety_checker=False)
    artifact = build(tmp_path, source, check="none", components=["unet"])
    assert "Resize" not in {node.op_type for node in graph_of(artifact, "unet").graph.node}
    unet = diffusers.UNet2DConditionModel.from_pretrained(source / "unet")
    for sides in [(4, 5), (6, 7), (8, 13), (23, 16), *([(1, 2), (3, 1)] if downsample_padding else [])]:
        inputs = {
            "sample": noise(2, 4, *sides),
            "timestep": np.float32([7]),
            "encoder_hidden_states": noise(2, 5, unet.config.cross_attention_dim),
        }
        assert_close(
            run(artifact, "unet", **inputs)["out_sample"], unet(*map(torch.tensor, inputs.values())).sample
        )


@pytest.mark.parametrize(
    ("change", "precision", "error", "message"),
    [
        (lambda t: t.pop("conv_in.bias"), "fp32", SourceError, "conv_in.bias is missing"),
        (
            lambda t: t.update({"conv_in.bias": noise(3)}),
            "fp32",
            SourceError,
            r"conv_in.bias is \[3\], not \[32\]",
        ),
        (
            lambda t: t.update({"mid_block.resnets.9.conv1.bias": noise(3)}),
            "fp32",
            SourceError,
            "has no layer",
        ),
        (lambda t: t["conv_in.bias"].fill(np.nan), "fp32", SourceError, "conv_in.bias holds NaN"),
        (
            lambda t: t["conv_in.weight"].fill(-1e5),
            "fp16",
            BuildError,
            "reaches 100,000, which does not fit float16",
        ),
    ],
)
def test_wrong_weights_are_named_even_without_checks(tiny, tmp_path, change, precision, error, message):
    source = changed_copy(tiny("sd15"), tmp_path / "source", UNET_FILE, change)
    with pytest.raises(error, match=message):
        build(tmp_path, source, {"precision": precision}, check="none", components=["unet"])
    assert not (tmp_path / "out/v").exists()


def test_one_failing_variant_does_not_stop_the_others(tiny, tmp_path):
    variants = {
        "bad": {"precision": "fp16", "keep_fp32": ["vae_encoder.nothing"]},
        "good": {"precision": "fp32"},
    }
    recipe = write_recipe(tmp_path, tiny("vae"), variants)
    result = CliRunner().invoke(main, ["build", str(recipe), "-o", str(tmp_path / "out"), "--check", "none"])
    assert result.exit_code == 1 and "bad: keep_fp32" in result.output
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good"]


def test_core_ml_takes_each_prompts_end_with_an_operator_that_it_has(tiny, tmp_path):
    variant = {"target": "coreml", "size": 64, "batch": 2}
    artifact = build(tmp_path, tiny("sdxl-base"), variant, components=["text_encoder_2"])
    assert "GatherND" not in {node.op_type for node in graph_of(artifact, "text_encoder_2").graph.node}
