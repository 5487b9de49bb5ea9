import dataclasses
import functools
import hashlib
import json
import re

import diffusers
import pytest
import torch

from publisher.errors import SourceError
from publisher.families.known import FAMILIES, FAMILY_BY_SHA256
from publisher.recipe import shipped
from publisher.recipe.loader import load_recipe
from publisher.recipe.spec import Source
from publisher.sources.formats.detection import detect_family
from publisher.sources.formats.single_file import SingleFile
from publisher.sources.locations.places import local_place
from tests import models
from tests.sources.support import (
    arrays_of,
    assert_holds,
    assert_same_weights,
    opened,
    original_checkpoint,
    original_vae,
    save,
    scheduler_of,
    with_ema,
)

UNET = "model.diffusion_model."


@pytest.fixture(scope="module")
def original(tiny):
    return functools.cache(lambda family: original_checkpoint(tiny(family)))


@pytest.fixture
def open_as_file(tiny, tmp_path):
    def open_tensors(family, tensors, source=None, metadata=None, **fields):
        file = save(tensors, tmp_path / "model.safetensors", metadata)
        return opened({"path": file, "config": tiny(family), **(source or {})}, **fields)

    return open_tensors


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): t for name, t in tensors.items()}


def without(prefix):
    return lambda tensors: {name: t for name, t in tensors.items() if not name.startswith(prefix)}


def adding(*names, shape=(1,)):
    return lambda tensors: tensors | {name: torch.full(shape, 0.5) for name in names}


@pytest.mark.parametrize("family", models.PIPELINES)
def test_a_single_file_loads_as_in_diffusers(tiny, original, tmp_path, family):
    file = save(original(family), tmp_path / ("model.ckpt" if "sd15" in family else "model.safetensors"))
    checkpoint = opened({"path": file, "config": tiny(family)})
    pipeline_class = getattr(diffusers, models.INDEXES[family]["_class_name"])
    unchecked = {} if "sdxl" in family else {"safety_checker": None}
    pipeline = pipeline_class.from_single_file(str(file), config=str(tiny(family)), **unchecked)
    assert checkpoint.family == family
    assert set(checkpoint.networks) == {"unet", "vae", *models.TEXT_ENCODERS[family]}
    assert checkpoint.index.get("safety_checker", [None])[0] is None
    for name, network in checkpoint.networks.items():
        assert_holds(network, getattr(pipeline, name))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("name", ["model.ckpt", "model.safetensors"])
def test_reduced_precisions_are_read_exactly(tiny, original, open_as_file, tmp_path, dtype, name):
    tensors = {key: tensor.to(dtype) for key, tensor in original("sdxl-refiner").items()}
    checkpoint = opened({"path": save(tensors, tmp_path / f"low-{name}"), "config": tiny("sdxl-refiner")})
    assert_same_weights(checkpoint, open_as_file("sdxl-refiner", {k: t.float() for k, t in tensors.items()}))


def test_ema_weights_are_taken_only_when_asked_for(original, open_as_file):
    main = open_as_file("sd15", with_ema(original("sd15"))).networks["unet"]
    expected = {name: array * 1.25 for name, array in arrays_of(main).items()}
    averaged = open_as_file("sd15", with_ema(original("sd15")), {"ema": True}).networks["unet"]
    assert_holds(averaged, expected)
    assert averaged.fingerprint != main.fingerprint


@pytest.mark.parametrize(
    ("dropped", "message"),
    [("model_ema.diffusion", "no separate EMA weights"), ("model_ema.diffusion_modelout2", "incomplete")],
)
def test_absent_ema_weights_are_an_error(original, open_as_file, dropped, message):
    with pytest.raises(SourceError, match=message):
        open_as_file("sd15", without(dropped)(with_ema(original("sd15"))), {"ema": True})


def transposed_projection(tensors):
    key = "conditioner.embedders.1.model.text_projection"
    return without(key)(tensors) | {f"{key}.weight": tensors[key].T}


def convolution_projections(tensors):
    is_projection = re.compile(rf"{UNET}.*proj_(in|out)\.weight").fullmatch
    return {name: t[..., None, None] if is_projection(name) else t for name, t in tensors.items()}


CLIP = "cond_stage_model.transformer."
UNTIDY = {
    "CLIP without text_model": ("sd15", renamed(r"\.text_model", "")),
    "both CLIP spellings": ("sd15", adding(f"{CLIP}final_layer_norm.weight", shape=(32,))),
    "merged position ids": ("sd15", adding(f"{CLIP}text_model.embeddings.position_ids", shape=(1, 77))),
    "hooked embedding": ("sd15", renamed("token_embedding", "token_embedding.wrapped")),
    "CLIP extras": ("sd15", adding(f"{CLIP}text_projection.weight", "cond_stage_model.logit_scale")),
    "leftovers": (
        "sd15",
        adding("betas", "model_ema.decay", "embedding_manager.x", "first_stage_model.loss.x"),
    ),
    "baked-in leftovers": (
        "sd15",
        adding("lora_te_x.lora_up.weight", "control_model.input_hint_block.0.bias"),
    ),
    "another family's encoder": ("sd15", adding("cond_stage_model.model.ln_final.weight", shape=(48,))),
    "flattened state_dict": ("sd15", renamed("^", "state_dict.")),
    "compiled": ("sd15", renamed("diffusion_model", "diffusion_model._orig_mod")),
    "half-converted VAE": ("sd15", renamed(r"attn_1\.([qkv])\.", r"attn_1.to_\1.")),
    "SD2 in SDXL's layout": ("sd21", renamed("cond_stage_model", "conditioner.embedders.0")),
    "SD2's unused layer": ("sd21", adding("cond_stage_model.model.transformer.resblocks.3.ln_1.bias")),
    "1x1 projections": ("sd21", convolution_projections),
    "projection as a weight": ("sdxl-base", transposed_projection),
}


@pytest.mark.parametrize("case", UNTIDY)
def test_an_untidy_file_gives_what_a_clean_one_does(tiny, original, open_as_file, case):
    family, untidy = UNTIDY[case]
    checkpoint = open_as_file(family, untidy(original(family)))
    assert_same_weights(checkpoint, opened(tiny(family), safety_checker=False))


def test_a_file_without_a_vae_needs_one_named(tiny, original, open_as_file):
    tensors = without("first_stage_model")(original("sd15"))
    with pytest.raises(SourceError, match="has no VAE"):
        open_as_file("sd15", tensors)
    checkpoint = open_as_file("sd15", tensors, vae={"path": tiny("sd15") / "vae"})
    assert_same_weights(checkpoint, opened(tiny("sd15"), safety_checker=False))


def test_a_bare_unet_builds_as_a_subset(tiny, original, open_as_file):
    tensors = {name.removeprefix(UNET): t for name, t in original("sd15").items() if name.startswith(UNET)}
    with pytest.raises(SourceError, match="has no text_encoder"):
        open_as_file("sd15", tensors)
    subset = {"components": ("unet",)}
    assert_same_weights(open_as_file("sd15", tensors, **subset), opened(tiny("sd15"), **subset))


def test_an_inpainting_file_adapts_its_family_config(original, open_as_file):
    tensors = adding(f"{UNET}input_blocks.0.0.weight", shape=(32, 9, 3, 3))(original("sdxl-base"))
    checkpoint = open_as_file("sdxl-base", tensors)
    assert checkpoint.index["_class_name"] == "StableDiffusionXLInpaintPipeline"
    assert checkpoint.networks["unet"].config["in_channels"] == 9


def test_markers_reach_the_scheduler(original, open_as_file):
    tensors = adding("v_pred", "ztsnr", shape=(0,))(original("sd15"))
    checkpoint = open_as_file("sd15", tensors, metadata={"modelspec.prediction_type": "epsilon"})
    scheduler = getattr(diffusers, checkpoint.index["scheduler"][1]).from_config(scheduler_of(checkpoint))
    assert scheduler.config.prediction_type == "v_prediction"
    assert scheduler.alphas_cumprod[-1] == 0
    with pytest.raises(SourceError, match="has a v_pred tensor"):
        open_as_file("sd15", tensors, {"prediction_type": "epsilon"})
    with pytest.raises(SourceError, match="zero terminal SNR"):
        open_as_file("sd15", tensors, scheduler="pndm")


def test_prediction_type_comes_from_recipe_metadata_or_sidecar(original, open_as_file, tmp_path):
    def predicts(*arguments):
        return scheduler_of(open_as_file("sd15", original("sd15"), *arguments)).get("prediction_type")

    assert predicts() is None
    assert predicts({"prediction_type": "v_prediction"}) == "v_prediction"
    assert predicts({}, {"modelspec.prediction_type": "v"}) == "v_prediction"
    (tmp_path / "model.yaml").write_bytes(b'model:\r\n  params:\r\n    parameterization: "v"\r\n')
    assert predicts() == "v_prediction"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"lora_unet_x.lora_up.weight": torch.ones(1)}, "is a LoRA"),
        (lambda _: {"control_model.input_hint_block.0.bias": torch.ones(1)}, "is a ControlNet"),
        (lambda _: {f"{UNET}double_blocks.0.bias": torch.ones(1)}, "no transformer of"),
        (lambda _: {"bert.pooler.bias": torch.ones(1)}, "such as bert.pooler.bias"),
        (without(UNET), "has no Stable Diffusion 1, 2 or XL UNet"),
        (adding(f"{UNET}input_blocks.0.0.weight", shape=(32, 5, 3, 3)), "takes 5 channels"),
        (adding(f"{UNET}label_emb.0.0.weight", shape=(8, 8)), "unCLIP"),
    ],
)
def test_other_kinds_of_file_are_named(original, open_as_file, change, message):
    with pytest.raises(SourceError, match=message):
        open_as_file("sd15", change(original("sd15")))


def test_another_familys_config_is_refused(original, open_as_file):
    with pytest.raises(SourceError, match="text features of width 48"):
        open_as_file("sd15", original("sd21"))


def skeleton(tmp_path, width, channels=4, extra=()):
    """The few tensors that detection looks at, at their real widths."""
    tensors = {
        f"{UNET}input_blocks.0.0.weight": torch.ones(1, channels, 3, 3),
        f"{UNET}output_blocks.3.1.transformer_blocks.0.attn2.to_k.weight": torch.ones(1, width),
    }
    return save(adding(*extra)(tensors), tmp_path / "skeleton.safetensors")


def family_of(file, **source):
    return detect_family(SingleFile(local_place(file)), Source(path=file, **source))


@pytest.mark.parametrize(
    ("shape", "source", "family"),
    [
        ((768,), {}, "sd15"),
        ((768,), {"family": "sd14"}, "sd14"),
        ((768, 9), {}, "sd15-inpaint"),
        ((1024,), {"family": "sd21-base"}, "sd21-base"),
        ((1024,), {"prediction_type": "epsilon"}, "sd21-base"),
        ((1024, 4, ["v_pred"]), {}, "sd21"),
        ((2048,), {}, "sdxl-base"),
        ((1280,), {}, "sdxl-refiner"),
    ],
)
def test_the_family_is_detected(tmp_path, shape, source, family):
    assert family_of(skeleton(tmp_path, *shape), **source) == family


@pytest.mark.parametrize(
    ("width", "source", "message"),
    [
        (1024, {}, "cannot tell which.*`family: sd21` .* or `family: sd21-base`"),
        (2048, {"family": "sd15"}, "tensors of Stable Diffusion XL"),
        (640, {}, "in `config`"),
    ],
)
def test_the_family_is_never_guessed(tmp_path, width, source, message):
    with pytest.raises(SourceError, match=message):
        family_of(skeleton(tmp_path, width), **source)


def test_a_known_hash_decides(tmp_path, monkeypatch):
    file = skeleton(tmp_path, 1024)
    monkeypatch.setitem(FAMILY_BY_SHA256, hashlib.sha256(file.read_bytes()).hexdigest(), "sd21-base")
    assert family_of(file) == "sd21-base"
    with pytest.raises(SourceError, match="official sd21-base file"):
        family_of(file, family="sd21")


def test_shipped_recipes_name_the_official_files():
    files = [load_recipe(shipped.FOLDER / f"{name}.yaml").source for name in shipped.names()]
    families = {(FAMILY_BY_SHA256[source.sha256], source.family) for source in files if source.file}
    unets = (name for name, family in FAMILIES.items() if "unet" in family.architecture.networks)
    assert families == {(family, family) for family in unets}


def test_configs_come_from_the_familys_repository_once(tiny, original, hub, tmp_path, monkeypatch):
    commit = hub.seed("acme/family", tiny("sd21"))
    monkeypatch.setitem(
        FAMILIES, "sd21", dataclasses.replace(FAMILIES["sd21"], repo="acme/family", revision=commit)
    )
    source = {"path": save(original("sd21"), tmp_path / "model.ckpt"), "family": "sd21"}
    checkpoint = opened(source)
    assert json.loads(checkpoint.files["tokenizer/special_tokens_map.json"])["pad_token"] == "!"
    assert {request.path.rpartition(".")[2] for request in hub.requests("resolve")} == {"json", "txt"}
    hub.log.clear()
    assert opened(source).files == checkpoint.files
    assert not hub.log


def test_a_lone_vae_file_needs_its_config(tiny, tmp_path):
    file = save(original_vae(tiny("sdxl-base") / "vae"), tmp_path / "vae.pt")
    with pytest.raises(SourceError, match="is a VAE, and its tensors cannot tell"):
        opened(file)
    checkpoint = opened({"path": file, "config": tiny("sdxl-base")})
    assert checkpoint.networks["vae"].config["scaling_factor"] == 0.13025
    assert_same_weights(checkpoint, opened(tiny("sdxl-base") / "vae"))
