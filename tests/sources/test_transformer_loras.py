"""LoRAs of the transformer families, in each form that trainers save.

diffusers cannot load every form. For the others, the reference merges the change into a file with the
original names, and lets diffusers convert that file.
"""

import re

import diffusers
import peft
import pytest
import torch
from diffusers.loaders import single_file_utils

from publisher.errors import SourceError
from tests.sources.support import arrays_of, assert_holds, opened, save, weights_in
from tests.sources.transformer_files import original_transformer

TOLERANCE = 2e-6
FAMILIES = ("flux2-klein-4b", "z-image-turbo", "flux1-dev", "sd35-medium")
WIDTH, Z_WIDTH = 64, 96


def _both(shapes):
    return {
        f"double_blocks.1.{side}_{name}": each for side in ("img", "txt") for name, each in shapes.items()
    }


_ATTENTION = {"attn.qkv": (3, 1), "attn.proj": (1, 1)}
# The rows and columns of modules under their original names, in widths.
_FLUX1 = _both(_ATTENTION | {"mlp.0": (4, 1), "mlp.2": (1, 4), "mod.lin": (6, 1)}) | {
    "single_blocks.0.linear1": (7, 1),
    "single_blocks.0.linear2": (1, 5),
    "single_blocks.0.modulation.lin": (3, 1),
    "final_layer.adaLN_modulation.1": (2, 1),
}
_KLEIN = _both(_ATTENTION | {"mlp.0": (6, 1), "mlp.2": (1, 3)}) | {
    "single_blocks.1.linear1": (9, 1),
    "single_blocks.1.linear2": (1, 4),
    "final_layer.adaLN_modulation.1": (2, 1),
}
ORIGINAL = {"flux1-dev": _FLUX1, "flux2-klein-4b": _KLEIN}


def factors(shapes, template, parts=("lora_down", "lora_up"), alpha=None, width=WIDTH):
    """`template` has `{dots}` or `{flat}` for the module."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, (rows, columns) in shapes.items():
        key = template.format(dots=name, flat=name.replace(".", "_"))
        tensors[f"{key}.{parts[0]}.weight"] = torch.randn(4, columns * width, generator=generator) / 8
        tensors[f"{key}.{parts[1]}.weight"] = torch.randn(rows * width, 4, generator=generator) / 8
        tensors |= {f"{key}.alpha": torch.tensor(alpha)} if alpha else {}
    return tensors


def merged(folder, file, network="transformer", scale=0.7):
    ours = opened(folder, loras=[{"path": file, "scale": scale}]).networks[network]
    assert ours.fingerprint != opened(folder).networks[network].fingerprint
    return ours


def assert_same(network, module):
    expected = module.state_dict()
    for name, array in arrays_of(network).items():
        spellings = (name, name.removeprefix("model."), name.removeprefix("text_model."))
        theirs = next(expected[each] for each in spellings if each in expected)
        assert (torch.from_numpy(array) - theirs).abs().max() <= TOLERANCE, name


def assert_matches_diffusers(folder, file, networks=("transformer",)):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.load_lora_weights(file.parent, weight_name=file.name)
    pipeline.fuse_lora(components=list(networks), lora_scale=0.7)
    pipeline.unload_lora_weights()
    for name in networks:
        assert_same(merged(folder, file, name), getattr(pipeline, name))


def with_adapter(module):
    torch.manual_seed(0)
    names = [name for name, each in module.named_modules() if isinstance(each, torch.nn.Linear)]
    config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=[name for name in names if name != "lm_head"],
        init_lora_weights=False,
    )
    return peft.get_peft_model(module, config), config


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_as_diffusers_and_onetrainer_save_it(tiny, tmp_path, family):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny(family))
    model, config = with_adapter(pipeline.transformer)
    layers = {
        n.removeprefix("base_model.model."): t for n, t in peft.get_peft_model_state_dict(model).items()
    }
    pipeline.save_lora_weights(
        tmp_path, transformer_lora_layers=layers, transformer_lora_adapter_metadata=config.to_dict()
    )
    file = tmp_path / "pytorch_lora_weights.safetensors"
    assert_matches_diffusers(tiny(family), file)
    flat = {}
    for name, tensor in layers.items():
        module, part = re.fullmatch(r"(.*)\.lora_([AB])\.weight", name).groups()
        key = f"lora_transformer_{module.replace('.', '_')}"
        flat |= {
            f"{key}.lora_{'down' if part == 'A' else 'up'}.weight": tensor,
            f"{key}.alpha": torch.tensor(6.0),
        }
    expected = arrays_of(merged(tiny(family), file))
    assert_holds(merged(tiny(family), save(flat, tmp_path / "flat.safetensors")), expected)


def test_a_kohya_lora_for_klein_matches_diffusers(tiny, tmp_path):
    blocks = {name: shape for name, shape in _KLEIN.items() if "blocks" in name}
    file = save(factors(blocks, "lora_unet_{flat}", alpha=2.0), tmp_path / "a.safetensors")
    assert_matches_diffusers(tiny("flux2-klein-4b"), file)


@pytest.mark.parametrize("template", ["diffusion_model.{dots}", "base_model.model.{dots}"])
def test_an_ai_toolkit_lora_for_klein_matches_diffusers(tiny, tmp_path, template):
    # A converted file keeps kohya's metadata, whose alpha is in its factors already.
    tensors = factors(_KLEIN, template, ("lora_A", "lora_B"))
    file = save(tensors, tmp_path / "a.safetensors", {"ss_network_alpha": "1"})
    assert_matches_diffusers(tiny("flux2-klein-4b"), file)


@pytest.mark.parametrize("template", ["lora_unet_{flat}", "diffusion_model.{dots}"])
def test_a_kohya_or_comfyui_lora_for_flux1_matches_diffusers(tiny, tmp_path, template):
    # diffusers drops the final layer here, and divides `linear1` only at the full width.
    shapes = {name: shape for name, shape in _FLUX1.items() if not re.search("linear1|final_layer", name)}
    clip = {f"text_model.encoder.layers.0.self_attn.{name}_proj": (1, 1) for name in ("q", "out")}
    tensors = factors(shapes, template, alpha=2.0) | factors(clip, "lora_te1_{flat}", alpha=3.0, width=32)
    file = save(tensors, tmp_path / "a.safetensors")
    assert_matches_diffusers(tiny("flux1-dev"), file, ("transformer", "text_encoder"))


def test_an_xlabs_lora_matches_diffusers(tiny, tmp_path):
    shapes = {
        f"double_blocks.0.processor.{n[5:]}_lora{side}": s for n, s in _ATTENTION.items() for side in "12"
    }
    shapes |= {"single_blocks.1.processor.qkv_lora": (3, 1), "single_blocks.1.processor.proj_lora": (1, 5)}
    file = save(factors(shapes, "{dots}", ("down", "up")), tmp_path / "a.safetensors")
    assert_matches_diffusers(tiny("flux1-dev"), file)


def test_a_fused_lora_for_z_image_matches_diffusers(tiny, tmp_path):
    """Where a file has a change both fused and apart, the second counts."""
    shapes = {f"{block}.attention.qkv": (3, 1) for block in ("layers.0", "layers.1", "noise_refiner.0")}
    shapes |= {f"layers.0.attention.{name}": (1, 1) for name in ("to_q", "to_k", "to_v", "out")}
    tensors = factors(shapes, "diffusion_model.{dots}", ("lora.down", "lora.up"), width=Z_WIDTH)
    assert_matches_diffusers(tiny("z-image-turbo"), save(tensors, tmp_path / "a.safetensors"))


def _change(kind, weight, generator):
    """A module's tensors, and the weight with all of its change."""
    rows, columns = weight.shape
    shapes = ((rows, 4), (4, columns), (rows, 4), (4, columns), (4, 8), (rows // 4, columns // 8))
    up, down, up2, down2, first, second = (torch.randn(shape, generator=generator) / 8 for shape in shapes)
    plain = {"lora_up.weight": up, "lora_down.weight": down}
    if kind == "LoKr":
        return {"lokr_w1": first, "lokr_w2": second}, weight + torch.kron(first, second)
    if kind == "LoHa":
        parts = {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up2, "hada_w2_b": down2}
        return parts, weight + (up @ down) * (up2 @ down2)
    changed = weight + up @ down
    if kind == "LoRA":
        return plain, changed
    norms = changed.norm(dim=int(kind == "DoRA by output"), keepdim=True)
    wanted = torch.rand(norms.shape, generator=generator) + 0.5
    return plain | {"dora_scale": wanted}, changed * wanted / norms


KINDS = ["LoRA", "LoHa", "LoKr", "DoRA by output", "DoRA by input"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_to_linear1_is_divided_among_its_four_parts(tiny, tmp_path, kind):
    expected = weights_in(tiny("flux1-dev") / "transformer")
    names = [
        f"single_transformer_blocks.1.{part}.weight"
        for part in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ]
    parts, changed = _change(
        kind, torch.cat([expected[name] for name in names]), torch.Generator().manual_seed(0)
    )
    expected |= zip(names, changed.split([WIDTH, WIDTH, WIDTH, 4 * WIDTH]), strict=True)
    file = save(
        {f"lora_unet_single_blocks_1_linear1.{n}": t for n, t in parts.items()}, tmp_path / "a.safetensors"
    )
    assert_holds(
        merged(tiny("flux1-dev"), file, scale=1), {n: t.numpy() for n, t in expected.items()}, TOLERANCE
    )


@pytest.mark.parametrize("kind", ["LoRA", "DoRA by output"])
def test_a_kohya_lora_for_sd3_changes_what_diffusers_makes_of_the_changed_file(tiny, tmp_path, kind):
    folder, generator = tiny("sd35-medium"), torch.Generator().manual_seed(0)
    original, tensors = original_transformer(folder), {}
    for name, weight in original.items():
        if weight.ndim == 2:
            parts, original[name] = _change(kind, weight, generator)
            key = f"lora_unet_{name.removesuffix('.weight').replace('.', '_')}"
            tensors |= {f"{key}.{part}": tensor for part, tensor in parts.items()}
    expected = single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers(original)
    ours = merged(folder, save(tensors, tmp_path / "a.safetensors"), scale=1)
    assert_holds(ours, {name: tensor.numpy() for name, tensor in expected.items()}, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "slot", "prefixes"),
    [
        ("flux1-dev", "text_encoder_2", ["lora_te3_", "lora_te2_", "text_encoders.t5xxl.transformer."]),
        ("sd35-medium", "text_encoder_3", ["lora_te3_", "text_encoder_3.", "base_model.model."]),
        ("sd35-medium", "text_encoder_2", ["lora_te2_", "text_encoders.clip_g.transformer."]),
        ("z-image-turbo", "text_encoder", ["lora_te_", "text_encoder.model.", "base_model.model."]),
        ("flux2-klein-4b", "text_encoder", ["lora_te1_", "text_encoders.qwen3_4b.transformer."]),
    ],
)
def test_a_text_encoders_lora_merges_as_in_peft(tiny, tmp_path, family, slot, prefixes):
    model, _ = with_adapter(getattr(diffusers.DiffusionPipeline.from_pretrained(tiny(family)), slot))
    layers, expected = peft.get_peft_model_state_dict(model), model.merge_and_unload()
    for number, prefix in enumerate(prefixes):
        tensors = {}
        for name, tensor in layers.items():
            module, part = re.fullmatch(r"base_model\.model\.(.*)\.(lora_.*)", name).groups()
            key = prefix + (module.replace(".", "_") if prefix.endswith("_") else module)
            tensors |= {f"{key}.{part}": tensor, f"{key}.alpha": torch.tensor(6.0)}
        assert_same(
            merged(tiny(family), save(tensors, tmp_path / f"{number}.safetensors"), slot, 1), expected
        )


_QUERY = {"transformer_blocks.0.attn.to_q": (1, 1)}


@pytest.mark.parametrize(
    ("family", "tensors", "message"),
    [
        ("flux2-klein-4b", factors(_FLUX1, "lora_unet_{flat}"), "3 of its 14 modules match nothing"),
        ("flux1-dev", factors(_KLEIN, "lora_unet_{flat}"), "for a weight of shape"),
        ("sd35-medium", factors(_FLUX1, "lora_unet_{flat}"), "match nothing"),
        ("z-image-turbo", factors(_QUERY, "transformer.{dots}"), "match nothing"),
        ("sd15", factors(_QUERY, "transformer.{dots}"), "match nothing"),
        ("flux1-schnell", factors({"guidance_in.out_layer": (1, 1)}, "lora_unet_{flat}"), "match nothing"),
        (
            "z-image-turbo",
            factors({"encoder.block.0.layer.0.SelfAttention.q": (1, 1)}, "lora_te3_{flat}"),
            "nothing",
        ),
        (
            "flux1-dev",
            factors(_QUERY, "transformer.{dots}") | factors(_QUERY, "lycoris_{flat}"),
            "one weight twice",
        ),
    ],
)
def test_a_lora_that_does_not_fit_is_refused(tiny, tmp_path, family, tensors, message):
    with pytest.raises(SourceError, match=message):
        opened(tiny(family), loras=[{"path": save(tensors, tmp_path / "a.safetensors")}])
