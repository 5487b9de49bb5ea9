"""Single files of the transformer families, and the networks that a recipe names beside them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from diffusers import AutoencoderTiny
from diffusers.loaders import single_file_utils as theirs

from publisher.checkpoint import StoredTensor
from publisher.cli.main import main
from publisher.errors import SourceError
from publisher.families.known import FAMILIES
from publisher.recipe.loader import load_recipe
from publisher.recipe.spec import Location
from publisher.sources.estimate import estimate
from publisher.sources.formats.tensors import Extent
from publisher.sources.locations import pinning
from publisher.sources.opening import open_checkpoint
from tests import models
from tests.building import build, manifest_of
from tests.sources.support import (
    assert_holds,
    assert_same_weights,
    copy_of,
    edit_json,
    open_clip,
    opened,
    original_checkpoint,
    recipe_of,
    save,
    scheduler_of,
    weights_in,
)
from tests.sources.test_hub import fetched
from tests.sources.transformer_files import comfy_checkpoint, original_ae, original_transformer, prefixed
from tests.transformer_models import PIPELINES, make_pipeline

KLEIN, Z_IMAGE, SCHNELL, DEV, MEDIUM, LARGE = PIPELINES
CONVERTERS = {
    KLEIN: theirs.convert_flux2_transformer_checkpoint_to_diffusers,
    Z_IMAGE: theirs.convert_z_image_transformer_checkpoint_to_diffusers,
    **dict.fromkeys((SCHNELL, DEV), theirs.convert_flux_transformer_checkpoint_to_diffusers),
    **dict.fromkeys((MEDIUM, LARGE), theirs.convert_sd3_transformer_checkpoint_to_diffusers),
}


def at(path):
    return Location(path=path)


def as_from_files(checkpoint):
    """diffusers, too, gives the first CLIP of an SD3 file the identity for a projection."""
    tensors = checkpoint.networks["text_encoder"].tensors
    if "text_projection.weight" in tensors:
        tensors["text_projection.weight"] = StoredTensor((32, 32), lambda: np.eye(32))
    return checkpoint


def without_weights(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """`other(family)` is a pipeline like `tiny(family)` with other weights."""
    root = tmp_path_factory.mktemp("other")
    return lambda family: (
        root / family if (root / family).exists() else make_pipeline(family, root / family, 1)
    )


@pytest.fixture
def official(remote, tiny, monkeypatch):
    """`official(family)` puts the narrow pipeline in the place of the family's pinned repository."""

    def seed(family):
        commit = remote.seed(FAMILIES[family].repo, tiny(family))
        monkeypatch.setitem(FAMILIES, family, replace(FAMILIES[family], revision=commit))

    return seed


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("family", PIPELINES)
def test_a_transformer_is_read_as_diffusers_converts_it(tiny, tmp_path, monkeypatch, family, prefix):
    original = original_transformer(tiny(family))
    file = save(prefixed(prefix, original), tmp_path / "a.safetensors")
    checkpoint = opened({"path": file, "config": tiny(family)})
    # diffusers' converter for FLUX.1 splits at the full model's width.
    split = torch.split
    monkeypatch.setattr(
        torch, "split", lambda t, sizes, dim: split(t, [size * 64 // 3072 for size in sizes], dim)
    )
    converted = {name: tensor.numpy() for name, tensor in CONVERTERS[family](dict(original)).items()}
    assert_holds(checkpoint.networks["transformer"], converted)
    assert_same_weights(checkpoint, opened(tiny(family)))
    assert (checkpoint.family, checkpoint.files) == (family, opened(tiny(family)).files)


@pytest.mark.parametrize("family", [KLEIN, Z_IMAGE, DEV, MEDIUM])
def test_a_checkpoint_with_every_network_needs_only_configs(tiny, tmp_path, family):
    file = save(comfy_checkpoint(tiny(family)), tmp_path / "a.safetensors")
    checkpoint = opened({"path": file, "config": without_weights(tiny(family), tmp_path)})
    assert_same_weights(checkpoint, as_from_files(opened(tiny(family))))
    assert checkpoint.notes == ()


def test_a_fused_tensor_is_read_once(tiny, tmp_path, monkeypatch):
    file = save(original_transformer(tiny(DEV)), tmp_path / "a.safetensors")
    transformer, counts, fill = (
        opened({"path": file, "config": tiny(DEV)}).networks["transformer"],
        [],
        Extent._fill,
    )
    monkeypatch.setattr(
        Extent, "_fill", lambda self, buffer: counts.append(len(buffer)) or fill(self, buffer)
    )
    matrices = [tensor.read() for tensor in transformer.tensors.values() if len(tensor.shape) == 2]
    assert sum(counts) == sum(matrix.nbytes for matrix in matrices)


def test_files_beside_a_transformer_are_used_and_the_rest_is_downloaded(
    remote, official, tiny, other, tmp_path
):
    official(DEV)
    file = save(original_transformer(other(DEV)), tmp_path / "a.safetensors")
    t5 = weights_in(other(DEV) / "text_encoder_2")
    t5 = save(t5 | {"encoder.embed_tokens.weight": t5["shared.weight"]}, tmp_path / "t5xxl.safetensors")
    fields = {"text_encoder_2": at(t5), "vae": at(save(original_ae(other(DEV)), tmp_path / "ae.safetensors"))}
    recipe = recipe_of(file, **fields)
    foreseen = estimate(recipe, pinning.pin(recipe))
    checkpoint, expected = opened(file, **fields), opened(other(DEV))
    expected.networks["text_encoder"] = opened(tiny(DEV)).networks["text_encoder"]
    assert_same_weights(checkpoint, expected)
    assert {path for path in fetched(remote) if path.endswith(".safetensors")} == {
        "text_encoder/model.safetensors"
    }
    assert foreseen.download == (tiny(DEV) / "text_encoder/model.safetensors").stat().st_size
    assert list(foreseen.parameters) == checkpoint.components
    assert checkpoint.family == DEV
    assert f"come from {FAMILIES[DEV].repo}: text_encoder." in checkpoint.notes[0]


def test_the_weights_that_a_config_folder_lends_are_pinned(tiny, other, tmp_path):
    folder = copy_of(tiny(KLEIN), tmp_path)
    source = {"path": save(original_transformer(folder), tmp_path / "a.safetensors"), "config": folder}
    before = pinning.pin(recipe_of(source))
    shutil.copy(other(KLEIN) / "text_encoder/model.safetensors", folder / "text_encoder")
    assert pinning.pin(recipe_of(source)) != before
    (folder / "text_encoder/model.safetensors").unlink()
    with pytest.raises(SourceError, match="has weights for text_encoder"):
        opened(source)


@pytest.mark.parametrize("form", ["pipeline", "folder", "file", "checkpoint"])
@pytest.mark.parametrize("family", [KLEIN, MEDIUM])
def test_each_network_is_swapped_from_each_form(tiny, other, tmp_path, family, form):
    donor, source = other(family), without_weights(tiny(family), tmp_path)
    names = list(FAMILIES[family].architecture.networks)
    if form == "file":
        places = {name: save(weights_in(donor / name), tmp_path / f"{name}.safetensors") for name in names}
    else:
        whole = donor if form == "pipeline" else save(comfy_checkpoint(donor), tmp_path / "a.safetensors")
        places = {name: donor / name if form == "folder" else whole for name in names}
    recipe = recipe_of(source, **{name: at(place) for name, place in places.items()})
    lineage = pinning.pin(recipe)
    expected = as_from_files(opened(donor)) if form in ("file", "checkpoint") else opened(donor)
    assert_same_weights(open_checkpoint(recipe, lineage), expected)
    assert sorted(lineage.swaps) == sorted(names)
    assert "transformer" in estimate(recipe, lineage).parameters


def test_a_swapped_network_is_not_downloaded_and_its_content_is_pinned(remote, tiny, other, tmp_path):
    remote.seed("acme/model", tiny(SCHNELL))
    file = shutil.copy(other(SCHNELL) / "text_encoder_2/model.safetensors", tmp_path / "t5.safetensors")
    fields = {"text_encoder_2": at(file), "transformer": at(other(SCHNELL) / "transformer")}
    opened({"repo": "acme/model"}, **fields)
    assert {path.split("/")[0] for path in fetched(remote) if "safetensors" in path} == {
        "text_encoder",
        "vae",
    }
    before = pinning.pin(recipe_of({"repo": "acme/model"}, **fields))
    shutil.copy(tiny(SCHNELL) / "text_encoder_2/model.safetensors", file)
    assert pinning.pin(recipe_of({"repo": "acme/model"}, **fields)).text_encoder_2 != before.text_encoder_2


@pytest.mark.parametrize("form", ["folder", "open_clip", "checkpoint"])
def test_the_clips_of_a_unet_are_swapped_too(tiny, tmp_path, form):
    donor = models.make_pipeline("sdxl-base", tmp_path / "sdxl-base", seed=3)
    tensors = (
        open_clip(weights_in(donor / "text_encoder_2")) if form == "open_clip" else original_checkpoint(donor)
    )
    place = donor / "text_encoder_2" if form == "folder" else save(tensors, tmp_path / "a.safetensors")
    expected = opened(tiny("sdxl-base"))
    expected.networks["text_encoder_2"] = opened(donor).networks["text_encoder_2"]
    assert_same_weights(opened(tiny("sdxl-base"), text_encoder_2=at(place)), expected)


def test_sd3_takes_a_first_clip_that_has_no_projection(tiny, tmp_path):
    tensors = weights_in(tiny(MEDIUM) / "text_encoder")
    del tensors["text_projection.weight"]
    encoder = opened(tiny(MEDIUM), text_encoder=at(save(tensors, tmp_path / "clip_l.safetensors")))
    assert np.array_equal(
        encoder.networks["text_encoder"].tensors["text_projection.weight"].read(), np.eye(32)
    )


def test_no_swap_or_name_makes_a_licence_freer(tiny, tmp_path):
    dev, schnell = (
        save(original_transformer(tiny(name)), tmp_path / f"{name}.safetensors") for name in (DEV, SCHNELL)
    )
    swapped = opened(tiny(SCHNELL), transformer=at(tiny(DEV)))
    assert (swapped.family, scheduler_of(swapped)) == (DEV, scheduler_of(opened(tiny(DEV))))
    # What lacks dev's guidance layers may be a fine-tune of it.
    assert opened(tiny(DEV), transformer=at(schnell)).family == DEV
    assert opened(tiny(DEV), transformer=at(tiny(SCHNELL))).family == DEV
    assert opened({"path": schnell, "config": tiny(DEV)}).family == DEV
    assert opened({"path": tiny(SCHNELL), "family": DEV}).family == DEV
    for source, fields in (
        (tiny(SCHNELL), {"transformer": at(dev)}),
        ({"path": dev, "config": tiny(SCHNELL)}, {}),
        ({"path": dev, "family": SCHNELL}, {}),
        ({"path": tiny(DEV), "family": SCHNELL}, {}),
    ):
        with pytest.raises(SourceError, match=r"FLUX\.1 dev"):
            opened(source, **fields)


@pytest.mark.parametrize(
    ("family", "name", "steps", "setting"),
    [
        (KLEIN, "flux-2-klein-4b", 4, {"is_distilled": True}),
        (KLEIN, "flux-2-klein-base-4b", None, {"is_distilled": False}),
        (Z_IMAGE, "z_image_turbo_bf16", 8, {"shift": 3}),
        (Z_IMAGE, "z_image_bf16", None, {"shift": 6}),
        (LARGE, "sd3.5_large_turbo", 4, {}),
    ],
)
def test_a_model_that_only_its_name_tells_gets_its_own_sampling(tiny, tmp_path, family, name, steps, setting):
    file = save(original_transformer(tiny(family)), tmp_path / f"{name}.safetensors")
    checkpoint = opened(tiny(family), transformer=at(file))
    assert checkpoint.sampling.steps == steps
    assert setting.items() <= (checkpoint.index | scheduler_of(checkpoint)).items()


@pytest.mark.parametrize(
    ("family", "name", "changes", "message"),
    [
        (DEV, "a", {"img_in.weight": (64, 384)}, "is FLUX.1 Fill, which is not supported"),
        (DEV, "flux1-kontext-dev", {}, "is FLUX.1 Kontext"),
        (KLEIN, "a", {"txt_in.weight": (4, 15360)}, "is FLUX.2 dev, which is not supported"),
        (Z_IMAGE, "a", {"siglip_embedder.1.weight": (4, 8)}, "is Z-Image Omni, which is not supported"),
        (DEV, "a", {"controlnet_blocks.0.weight": (4, 4)}, "is a ControlNet"),
        (KLEIN, "a", {"txt_in.weight": (4, 12288)}, "is FLUX.2 klein 9B"),
        (DEV, "a", {"double_blocks.2.img_attn.qkv.weight": (6, 4)}, "has num_layers 3, and that of"),
    ],
)
def test_another_kind_of_transformer_is_named(tiny, tmp_path, family, name, changes, message):
    tensors = original_transformer(tiny(family)) | {key: torch.ones(shape) for key, shape in changes.items()}
    with pytest.raises(SourceError, match=message):
        opened({"path": save(tensors, tmp_path / f"{name}.safetensors"), "config": tiny(family)})


@pytest.mark.parametrize(
    ("family", "field", "donor", "part", "name", "message"),
    [
        (DEV, "transformer", KLEIN, "transformer", "a", "is FLUX.2 klein, and the source is FLUX.1 dev"),
        (DEV, "transformer", KLEIN, "transformer", None, "needs a FluxTransformer2DModel"),
        (MEDIUM, "transformer", LARGE, "transformer", None, "is Stable Diffusion 3.5 large"),
        (DEV, "transformer", "sd15", "unet", "a", "holds no transformer"),
        (DEV, "unet", "sd15", "unet", None, "FLUX.1 has no `unet`"),
        ("sd15", "transformer", DEV, "transformer", None, "has no `transformer`"),
        (DEV, "text_encoder_3", DEV, "text_encoder_2", None, "has no `text_encoder_3`"),
        (DEV, "text_encoder", DEV, "text_encoder_2", "a", "needs a CLIP of width 32, and .* holds none"),
        (DEV, "text_encoder", DEV, "text_encoder_2", None, "needs a CLIP, not t5"),
        (MEDIUM, "text_encoder_2", MEDIUM, "text_encoder", "a", "holds one of width 32"),
        (KLEIN, "text_encoder", Z_IMAGE, "text_encoder", None, "wrong num_hidden_layers"),
        (Z_IMAGE, "text_encoder", KLEIN, "text_encoder", None, "its num_hidden_layers is 29"),
        (MEDIUM, "vae", DEV, "vae", "ae", "for FLUX.1 and Z-Image, where the source needs"),
        (MEDIUM, "vae", DEV, "vae", None, "its scaling_factor is 0.3611"),
        (DEV, "vae", KLEIN, "vae", "a", "its latent_channels is 32"),
        (KLEIN, "vae", DEV, "vae", None, "needs an AutoencoderKLFlux2"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(tiny, tmp_path, family, field, donor, part, name, message):
    folder = tiny(donor) / part
    place = save(weights_in(folder), tmp_path / f"{name}.safetensors") if name else folder
    with pytest.raises(SourceError, match=message):
        opened(tiny(family), **{field: at(place)})


def test_a_tiny_autoencoder_draws_and_the_other_familys_is_refused(tiny, tmp_path):
    torch.manual_seed(0)
    file = save(AutoencoderTiny(latent_channels=16).state_dict(), tmp_path / "taef1.safetensors")
    artifact = build(tmp_path / "build", tiny(Z_IMAGE), vae={"path": str(file)})
    assert json.loads((artifact / "vae_decoder/config.json").read_text())["_class_name"] == "AutoencoderTiny"
    assert manifest_of(artifact)["drawing"]["psnr"] > 60
    for family, message in ((MEDIUM, "for FLUX.1 and Z-Image"), (KLEIN, "needs an AutoencoderKLFlux2")):
        with pytest.raises(SourceError, match=message):
            opened(tiny(family), vae=at(file))


def test_an_encoder_for_another_vocabulary_is_refused(tiny, tmp_path):
    donor = copy_of(tiny(Z_IMAGE), tmp_path)
    vocabulary = json.loads((donor / "tokenizer/vocab.json").read_text())
    edit_json(donor / "tokenizer/vocab.json", x=vocabulary["y"], y=vocabulary["x"])
    with pytest.raises(SourceError, match="another vocabulary"):
        opened(tiny(Z_IMAGE), text_encoder=at(donor))


@pytest.mark.parametrize("form", ["folder", "file"])
@pytest.mark.parametrize("family", [KLEIN, DEV, MEDIUM])
def test_init_writes_a_recipe_with_the_licence_and_the_settings(tiny, official, tmp_path, family, form):
    official(family)
    source = (
        tiny(family)
        if form == "folder"
        else save(original_transformer(tiny(family)), tmp_path / "a.safetensors")
    )
    result = CliRunner().invoke(
        main, ["init", str(source), "-o", str(tmp_path / "r.yaml")], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    recipe, known = load_recipe(tmp_path / "r.yaml"), FAMILIES[family]
    assert (recipe.license, recipe.license_name) == (known.license, known.license_name)
    assert recipe.sampling.given() == {"steps": known.sampling.steps, "guidance": known.sampling.guidance}
    assert_same_weights(open_checkpoint(recipe, pinning.pin(recipe)), opened(tiny(family)))
