import re

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.utils import convert_state_dict_to_diffusers

from publisher.errors import SourceError
from publisher.recipe.loader import load_recipe
from publisher.sources.locations import pinning
from publisher.sources.opening import open_checkpoint
from tests.building import write_recipe
from tests.sources.support import (
    arrays_of,
    assert_holds,
    edit_json,
    opened,
    original_unet_name,
    save,
    weights_in,
)

TOLERANCE = 2e-6


def kohya_lora(folder, seed=0, rank=4):
    """For every attention, feed-forward and residual convolution weight, named as kohya's trainer does."""
    generator = torch.Generator().manual_seed(seed)
    is_xl = "sdxl" in folder.name
    prefixes = {"unet": "lora_unet", "text_encoder": "lora_te1" if is_xl else "lora_te"}
    tensors = {}
    for network, prefix in (prefixes | ({"text_encoder_2": "lora_te2"} if is_xl else {})).items():
        weights = weights_in(folder / network)
        for name, weight in weights.items():
            if weight.ndim == 1 or not any(part in name for part in ("_block", ".layers.")):
                continue
            spelling = original_unet_name(name, weights) if is_xl and network == "unet" else name
            key = f"{prefix}_{spelling.removesuffix('.weight').replace('.', '_')}"
            up_shape = (len(weight), rank, 1, 1)[: weight.ndim]
            tensors[f"{key}.lora_down.weight"] = torch.randn(rank, *weight.shape[1:], generator=generator) / 8
            tensors[f"{key}.lora_up.weight"] = torch.randn(up_shape, generator=generator) / 8
            tensors[f"{key}.alpha"] = torch.tensor(rank / 2)
    return tensors


def assert_matches_diffusers(folder, loras):
    checkpoint = opened(folder, loras=[{"path": path, "scale": scale} for path, scale in loras])
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    for path, scale in loras:
        pipeline.load_lora_weights(path.parent, weight_name=path.name)
        pipeline.fuse_lora(lora_scale=scale)
        pipeline.unload_lora_weights()
    plain = opened(folder)
    for name in ("unet", "text_encoder", "text_encoder_2"):
        if name in checkpoint.networks:
            assert checkpoint.networks[name].fingerprint != plain.networks[name].fingerprint
            assert_holds(checkpoint.networks[name], getattr(pipeline, name), TOLERANCE)
    assert checkpoint.networks["vae"].fingerprint == plain.networks["vae"].fingerprint


def test_two_kohya_loras_match_diffusers(tiny, tmp_path):
    first = save(kohya_lora(tiny("sd21")), tmp_path / "first.safetensors")
    second = save(kohya_lora(tiny("sd21"), seed=1, rank=2), tmp_path / "second.safetensors")
    assert_matches_diffusers(tiny("sd21"), [(first, 0.8), (second, -0.5)])


def test_a_kohya_lora_for_sdxl_matches_diffusers(tiny, tmp_path):
    lora = save(kohya_lora(tiny("sdxl-base")), tmp_path / "xl.safetensors")
    assert_matches_diffusers(tiny("sdxl-base"), [(lora, 0.7)])


def adapter_config(modules, **options):
    return peft.LoraConfig(r=4, lora_alpha=12, target_modules=modules, init_lora_weights=False, **options)


@pytest.mark.parametrize("spelling", ["peft", "diffusers"])
def test_a_lora_saved_by_diffusers_matches_it(tiny, tmp_path, spelling):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny("sd21"))
    configs = {
        "unet": adapter_config(["to_q", "to_out.0", "conv1"], alpha_pattern={"attn1.to_q": 3}),
        "text_encoder": adapter_config(["q_proj", "out_proj", "fc1"], use_rslora=True),
    }
    saved = {}
    for name, config in configs.items():
        getattr(pipeline, name).add_adapter(config)
        layers = peft.get_peft_model_state_dict(getattr(pipeline, name))
        if spelling == "peft":
            saved |= {f"{name}_lora_layers": layers, f"{name}_lora_adapter_metadata": config.to_dict()}
        else:
            saved[f"{name}_lora_layers"] = convert_state_dict_to_diffusers(layers)
    pipeline.save_lora_weights(tmp_path, **saved)
    assert_matches_diffusers(tiny("sd21"), [(tmp_path / "pytorch_lora_weights.safetensors", 0.6)])


def test_a_peft_folder_takes_alpha_from_its_config(tiny, tmp_path):
    unet = diffusers.UNet2DConditionModel.from_pretrained(tiny("sd15") / "unet")
    model = peft.get_peft_model(unet, adapter_config(["to_k", "proj_in"]))
    model.save_pretrained(tmp_path)
    checkpoint = opened(tiny("sd15"), loras=[{"path": tmp_path}], components=("unet",))
    assert_holds(checkpoint.networks["unet"], model.merge_and_unload(), TOLERANCE)


MODULE = "mid_block.attentions.0.transformer_blocks.0.attn1"
KEY = f"lora_unet_{MODULE.replace('.', '_')}_to_out_0"
ONE = {f"{KEY}.lora_down.weight": torch.ones(2, 64), f"{KEY}.lora_up.weight": torch.ones(64, 2)}


@pytest.mark.parametrize(
    "template",
    [
        f"{MODULE}.processor.to_out_lora.{{}}.weight",
        "diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_out.0.lora_{}.weight",
    ],
)
def test_older_spellings_reach_the_same_weight(tiny, tmp_path, template):
    tensors = dict(zip(map(template.format, ("down", "up")), ONE.values(), strict=True))
    lora = {"path": save(tensors, tmp_path / "lora.pt"), "scale": 0.25}
    expected = arrays_of(opened(tiny("sd15")).networks["unet"])
    expected[f"{MODULE}.to_out.0.weight"] += 0.5
    assert_holds(opened(tiny("sd15"), loras=[lora]).networks["unet"], expected, TOLERANCE)


def test_a_lora_applies_to_a_subset_and_before_clip_skip(tiny, tmp_path):
    loras = [{"path": save(kohya_lora(tiny("sd15")), tmp_path / "lora.safetensors")}]
    whole = arrays_of(opened(tiny("sd15"), loras=loras).networks["text_encoder"])
    part = opened(tiny("sd15"), loras=loras, components=("text_encoder",), clip_skip=2)
    assert_holds(part.networks["text_encoder"], {n: a for n, a in whole.items() if ".layers.2." not in n})


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            ONE | {k.replace("mid_block", "up_blocks_9"): t for k, t in ONE.items()},
            "1 of its 2 modules match",
        ),
        ({k.replace("lora_unet", "lora_te2"): t for k, t in ONE.items()}, "match nothing"),
        (ONE | {f"{KEY}.lora_down.weight": torch.ones(2, 48)}, r"for a weight of shape \(64, 64\)"),
        (ONE | {f"{KEY}.lora_down.weight": torch.ones(3, 64)}, "damaged"),
        (ONE | {f"{KEY}.alpha": torch.tensor(torch.nan)}, "alpha"),
        ({f"{KEY}.lora_down.weight": torch.ones(2, 64)}, "lacks its up weight"),
        (ONE | {f"{KEY}.dora_scale": torch.ones(63)}, "does not fit"),
        ({f"{KEY}.hada_w1_a": torch.ones(64, 2)}, "lacks its hada_w1_b"),
        ({f"{KEY}.oft_blocks": torch.ones(64)}, "holds OFT weights"),
        (ONE | {f"{KEY}.lora_up.weight": torch.zeros(64, 2)}, "changes nothing"),
        (ONE | {f"{KEY}.alpha": torch.tensor(0.0)}, "changes nothing"),
        (ONE | {f"{KEY}.lora_down.weight": torch.zeros(2, 64)}, "stretch of zeros"),
        (ONE | {"bundle_emb.zork.t5": torch.ones(1, 8)}, "no textual inversion for CLIP"),
        (ONE | {"emb_params": torch.ones(2)}, "no part of a LoRA, such as emb_params"),
        ({"conv_in.weight": torch.ones(2)}, "holds no LoRA weights"),
    ],
)
def test_what_cannot_be_merged_is_refused(tiny, tmp_path, tensors, message):
    with pytest.raises(SourceError, match=message):
        opened(tiny("sd15"), loras=[{"path": save(tensors, tmp_path / "lora.safetensors")}])


LAYERS = ["to_q", "to_out.0", "conv1", "proj_in", "ff.net.2"]
PEFT_KINDS = {
    "DoRA": lambda: adapter_config(LAYERS, use_dora=True),
    "LoHa": lambda: peft.LoHaConfig(r=3, alpha=5, target_modules=LAYERS, alpha_pattern={"conv1": 2}),
    "LoHa with cores": lambda: peft.LoHaConfig(
        r=3, alpha=5, target_modules=LAYERS, use_effective_conv2d=True
    ),
    "LoKr": lambda: peft.LoKrConfig(r=2, alpha=5, target_modules=LAYERS),
    "LoKr of whole matrices": lambda: peft.LoKrConfig(r=64, alpha=5, target_modules=LAYERS),
    "LoKr with cores": lambda: peft.LoKrConfig(
        r=1, alpha=5, target_modules=LAYERS, use_effective_conv2d=True, decompose_both=True
    ),
}


def trained(folder, config):
    """A UNet whose adapter has random weights, a DoRA's norms among them."""
    torch.manual_seed(0)
    model = peft.get_peft_model(diffusers.UNet2DConditionModel.from_pretrained(folder / "unet"), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape) / 5
    return model


@pytest.mark.parametrize("kind", PEFT_KINDS)
def test_loha_lokr_and_dora_merge_as_in_peft(tiny, tmp_path, kind):
    model = trained(tiny("sd15"), PEFT_KINDS[kind]())
    model.save_pretrained(tmp_path)
    checkpoint = opened(tiny("sd15"), loras=[{"path": tmp_path}], components=("unet",))
    assert_holds(checkpoint.networks["unet"], model.merge_and_unload(), TOLERANCE)


@pytest.mark.parametrize(("kind", "alpha"), [("DoRA", 12), ("LoHa with cores", 5), ("LoKr", 5)])
def test_they_merge_alike_under_kohyas_names(tiny, tmp_path, kind, alpha):
    model, tensors = trained(tiny("sd15"), PEFT_KINDS[kind]()), {}
    names = {"lora_A": "lora_down", "lora_B": "lora_up", "lora_magnitude_vector": "dora_scale"}
    for name, tensor in peft.get_peft_model_state_dict(model).items():
        module, part = re.fullmatch(r"base_model\.model\.(.*?)\.((?:lora|hada|lokr)_.*)", name).groups()
        key, part = (
            f"lora_unet_{module.replace('.', '_')}",
            re.sub(r"^\w+", lambda m: names.get(m[0], m[0]), part),
        )
        if part.startswith("dora_scale"):
            part, tensor = "dora_scale", tensor.reshape(-1, *[1] * max(tensor.ndim - 1, 1))
        tensors |= {f"{key}.{part}": tensor, f"{key}.alpha": torch.tensor(float(alpha))}
    lora = {"path": save(tensors, tmp_path / "lycoris.safetensors")}
    assert_holds(opened(tiny("sd15"), loras=[lora]).networks["unet"], model.merge_and_unload(), TOLERANCE)


def merged_weight(tiny, tmp_path, tensors, metadata=None, scale=1):
    lora = {"path": save(tensors, tmp_path / "lora.safetensors", metadata), "scale": scale}
    before, after = (opened(tiny("sd15"), loras=loras).networks["unet"] for loras in ([], [lora]))
    return (torch.from_numpy(each.tensors[f"{MODULE}.to_out.0.weight"].read()) for each in (before, after))


def test_a_dora_by_input_has_those_norms_and_its_scale_goes_part_of_the_way(tiny, tmp_path):
    tensors = ONE | {f"{KEY}.dora_scale": torch.linspace(1, 2, 64)[None]}
    before, whole = merged_weight(tiny, tmp_path, tensors)
    torch.testing.assert_close(whole, (before + 2) / (before + 2).norm(dim=0) * torch.linspace(1, 2, 64))
    torch.testing.assert_close(
        list(merged_weight(tiny, tmp_path, tensors, scale=0.25))[1], before.lerp(whole, 0.25)
    )


def test_lycoris_does_not_scale_a_lokr_of_whole_matrices(tiny, tmp_path):
    first, second = torch.randn(4, 8), torch.randn(16, 8)
    tensors = {f"{KEY}.lokr_w1": first, f"{KEY}.lokr_w2": second, f"{KEY}.alpha": torch.tensor(1e10)}
    before, after = merged_weight(tiny, tmp_path, tensors)
    torch.testing.assert_close(after, before + torch.kron(first, second))


def test_kohyas_metadata_gives_the_alpha_where_no_tensor_does(tiny, tmp_path):
    before, after = merged_weight(tiny, tmp_path, ONE, {"ss_network_alpha": "0.5"})
    torch.testing.assert_close(after, before + 0.5)
    before, after = merged_weight(
        tiny, tmp_path, ONE | {f"{KEY}.alpha": torch.tensor(2)}, {"ss_network_alpha": "0.5"}
    )
    torch.testing.assert_close(after, before + 2)


def test_a_module_that_training_never_reached_may_be_zero(tiny, tmp_path):
    idle = {name.replace("attn1", "attn2"): tensor * ("down" in name) for name, tensor in ONE.items()}
    before, after = merged_weight(tiny, tmp_path, ONE | idle)
    torch.testing.assert_close(after, before + 2)


@pytest.mark.parametrize("how", ["config beside the link", "config beside its target", "renamed"])
def test_the_alpha_is_found_beside_a_link_or_a_renamed_adapter(tiny, tmp_path, how):
    model = trained(tiny("sd15"), adapter_config(["to_k"]))
    model.save_pretrained(tmp_path / "a")
    (tmp_path / "b").mkdir()
    file, link = tmp_path / "a/adapter_model.safetensors", tmp_path / "b/style.safetensors"
    if how == "renamed":
        link = file.rename(file.with_name("style.safetensors"))
    elif how == "config beside its target":
        link.symlink_to(file)
    else:
        file.rename(tmp_path / "b/0a1b")
        file.symlink_to("../b/0a1b")
        link = file
    recipe = load_recipe(write_recipe(tmp_path, tiny("sd15"), {"v": {}}, loras=[{"path": str(link)}]))
    lineage = pinning.pin(recipe)
    assert_holds(open_checkpoint(recipe, lineage).networks["unet"], model.merge_and_unload(), TOLERANCE)
    edit_json(tmp_path / "a/adapter_config.json", init_lora_weights="pissa")
    assert pinning.pin(recipe) != lineage
    with pytest.raises(SourceError, match="trained on changed base weights"):
        open_checkpoint(recipe, pinning.pin(recipe))


def test_a_dora_that_diffusers_converted_to_kohyas_names(tiny, tmp_path):
    model = trained(
        tiny("sd15"), peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "conv2"], use_dora=True)
    )
    state = {
        name.replace("base_model.model", "unet"): each
        for name, each in peft.get_peft_model_state_dict(model).items()
    }
    lora = {"path": save(diffusers.utils.convert_state_dict_to_kohya(state), tmp_path / "a.safetensors")}
    assert_holds(opened(tiny("sd15"), loras=[lora]).networks["unet"], model.merge_and_unload(), TOLERANCE)


def test_a_peft_adapter_of_the_second_text_encoder(tiny, tmp_path):
    encoder = transformers.CLIPTextModelWithProjection.from_pretrained(tiny("sdxl-base") / "text_encoder_2")
    model = peft.get_peft_model(
        encoder,
        adapter_config(["q_proj"], alpha_pattern={"^text_model.encoder.layers.0.self_attn.q_proj": 3}),
    )
    model.save_pretrained(tmp_path)
    checkpoint = opened(tiny("sdxl-base"), loras=[{"path": tmp_path}])
    assert_holds(checkpoint.networks["text_encoder_2"], model.merge_and_unload(), TOLERANCE)


def test_a_kohya_lora_takes_nothing_from_a_stray_adapter_config(tiny, tmp_path):
    adapter_config(["to_k"], use_rslora=True).save_pretrained(tmp_path)
    before, after = merged_weight(tiny, tmp_path, ONE | {f"{KEY}.alpha": torch.tensor(2.0)})
    torch.testing.assert_close(after, before + 2)
