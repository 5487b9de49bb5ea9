import getpass
import hashlib
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import publisher
from publisher import events
from publisher.artifact import checksums
from publisher.artifact.verification import verify_folder
from publisher.cli.main import main
from publisher.errors import BuildError, CheckError, SourceError
from publisher.precisions import PRECISIONS
from publisher.sources.formats.tensors import Extent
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
from tests.bundles import read_tree

UNET_FILE = f"unet/{models.DIFFUSERS_WEIGHTS}"


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def steps_during(action):
    seen = []
    with events.listening(seen.append):
        action()
    return [event.step.label for event in seen if isinstance(event, events.Started)]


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


def test_openvino_ir_is_half_the_size_and_checked_on_openvino(tiny, tmp_path):
    variant = {"target": "openvino", "format": "openvino", "precision": "fp16"}
    artifact = build(tmp_path, tiny("sd15"), variant)
    assert {path.name for path in (artifact / "unet").iterdir()} == {
        "openvino_model.xml",
        "openvino_model.bin",
        "config.json",
    }
    assert (artifact / "unet/openvino_model.bin").stat().st_size < 0.55 * (
        tiny("sd15") / UNET_FILE
    ).stat().st_size
    assert {each["check"]["provider"] for each in manifest_of(artifact)["components"].values()} == {
        "OpenVINO CPU"
    }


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


def test_equal_inputs_give_equal_bytes_that_name_no_place(tiny, tmp_path, empty_cache, monkeypatch):
    variant = {"target": "cuda", "precision": "fp16"}
    first = build(tmp_path / "a", tiny("sd15"), variant, check="none")
    copy = changed_copy(tiny("sd15"), tmp_path / "elsewhere", UNET_FILE, lambda tensors: None)
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    recipe = write_recipe(tmp_path, copy, {"v": variant})
    subprocess.run(
        [sys.executable, "-m", "publisher", "build", recipe, "-o", tmp_path / "b", "--check", "none"],
        check=True,
    )
    assert (first / "SHA256SUMS").read_text() == (tmp_path / "b/v/SHA256SUMS").read_text()
    private = [
        tmp_path.parent.name,
        "site-packages",
        str(Path(publisher.__file__).parent),
        f"/{getpass.getuser()}/",
    ]
    for path in filter(Path.is_file, first.rglob("*")):
        assert not [text for text in private if text.encode() in path.read_bytes()], path


def test_a_fine_tune_traces_nothing_imports_no_torch_and_is_not_served_stale(tiny, tmp_path):
    first = build(tmp_path / "a", tiny("sd21"), check="none")
    tuned = changed_copy(
        tiny("sd21"), tmp_path / "tuned", UNET_FILE, lambda tensors: tensors["conv_out.bias"].fill(3)
    )
    recipe = write_recipe(tmp_path, tuned, {"v": {"precision": "fp32"}})
    script = "import publisher, sys; publisher.build(*sys.argv[1:], check='none')"
    script += "; sys.exit(bool({'torch', 'onnx_ir'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", script, recipe, tmp_path / "b"], check=True)
    before, after = (manifest_of(artifact)["files"] for artifact in (first, tmp_path / "b/v"))
    assert [path for path in before if before[path] != after[path]] == ["unet/weights.pb"]


def test_finished_components_are_reused_unless_damaged(tiny, tmp_path, empty_cache):
    def work():
        labels = steps_during(lambda: build(tmp_path, tiny("vae"), components=["vae_encoder"]))
        return [label.split()[0] for label in labels if not label.startswith(("Writing", "Hashing"))]

    assert work() == ["Tracing", "Building", "Running", "Checking"]
    digest = manifest_of(tmp_path / "out/v")["digest"]
    assert work() == []
    weights, (template,) = tmp_path / "out/v/vae_encoder/weights.pb", empty_cache.glob("templates/*")
    for path, redone in [(weights, ["Building"]), (template, ["Tracing"])]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        assert work() == redone
        assert manifest_of(tmp_path / "out/v")["digest"] == digest
        assert verify_folder(tmp_path / "out/v").differences == ()
    (tmp_path / "link").hardlink_to(weights)
    assert work() == ["Building"] and weights.stat().st_nlink == 1


def test_a_finished_component_that_cannot_be_read_is_built_again(tiny, tmp_path, monkeypatch):
    def fail(path):
        raise PermissionError(path)

    digest = manifest_of(build(tmp_path, tiny("vae"), check="none"))["digest"]
    monkeypatch.setattr(checksums, "chunks_of", fail)
    assert manifest_of(build(tmp_path, tiny("vae"), check="none"))["digest"] == digest


def test_a_build_leaves_one_copy_of_the_weights_and_no_lock(tiny, tmp_path, empty_cache):
    artifact = build(tmp_path, tiny("vae"), check="none")
    assert not [*empty_cache.rglob("*.pb"), *empty_cache.rglob("*.lock")]
    assert list(artifact.parent.iterdir()) == [artifact]
    assert verify_folder(artifact).differences == () and not list(artifact.glob(".*"))


def test_a_failed_check_of_files_that_are_already_in_the_output_loses_none(tiny, tmp_path, monkeypatch):
    artifact = build(tmp_path, tiny("vae"), check="none")
    before = read_tree(artifact.parent)
    monkeypatch.setitem(PRECISIONS, "fp32", replace(PRECISIONS["fp32"], tolerance=0))
    with pytest.raises(CheckError):
        build(tmp_path, tiny("vae"))
    assert read_tree(artifact.parent) == before


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_variant_reads_each_tensor_once(tiny, tmp_path, monkeypatch, precision):
    # The first build leaves int8's calibration in the cache.
    build(tmp_path / "a", tiny("sd15"), {"precision": precision}, check="none", components=["unet"])
    reads, read = Counter(), Extent.read
    monkeypatch.setattr(Extent, "read", lambda extent: reads.update([extent.name]) or read(extent))
    build(tmp_path / "b", tiny("sd15"), {"precision": precision}, check="none", components=["unet"])
    assert set(reads.values()) == {1}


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


def test_ir_has_the_same_bytes_whatever_was_converted_before(tiny, tmp_path):
    variant = {"precision": "fp16", "target": "openvino", "format": "openvino"}
    folders = [build(tmp_path / name, tiny("sd15"), variant, check="none", rebuild=True) for name in "ab"]
    assert manifest_of(folders[0])["files"] == manifest_of(folders[1])["files"]


def test_core_ml_takes_each_prompts_end_with_an_operator_that_it_has(tiny, tmp_path):
    variant = {"target": "coreml", "size": 64, "batch": 2}
    artifact = build(tmp_path, tiny("sdxl-base"), variant, components=["text_encoder_2"])
    assert "GatherND" not in {node.op_type for node in graph_of(artifact, "text_encoder_2").graph.node}
