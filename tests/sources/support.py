"""Opening sources, comparing them, and writing tiny pipelines as single files."""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from publisher.recipe.spec import Recipe, Source, Variant
from publisher.sources.locations import pinning
from publisher.sources.opening import open_checkpoint


def recipe_of(source, **fields):
    """`source` is a path, or the fields of a source."""
    source = Source(**source) if isinstance(source, dict) else Source(path=source)
    return Recipe(name="model", license="mit", source=source, variants={"fp32-cpu": Variant()}, **fields)


def opened(source, **fields):
    recipe = recipe_of(source, **fields)
    return open_checkpoint(recipe, pinning.pin(recipe))


def arrays_of(network):
    arrays = {name: tensor.read() for name, tensor in network.tensors.items()}
    for name, array in arrays.items():
        assert array.flags.c_contiguous
        assert array.shape == network.tensors[name].shape
    return arrays


def assert_holds(network, expected, tolerance=0):
    """`expected` is a torch module, or arrays by name."""
    if isinstance(expected, torch.nn.Module):
        expected = {name: tensor.detach().numpy() for name, tensor in expected.named_parameters()}
    found = {name.replace("text_model.", ""): array for name, array in arrays_of(network).items()}
    expected = {name.replace("text_model.", ""): array for name, array in expected.items()}
    assert found.keys() == expected.keys()
    for name, array in found.items():
        assert array.shape == expected[name].shape, name
        assert np.abs(array.astype(np.float64) - expected[name]).max() <= tolerance, name


def assert_same_weights(checkpoint, other):
    assert checkpoint.networks.keys() == other.networks.keys()
    for name, network in checkpoint.networks.items():
        assert_holds(network, arrays_of(other.networks[name]))


def scheduler_of(checkpoint):
    return json.loads(checkpoint.files["scheduler/scheduler_config.json"])


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights_in(folder):
    (file,) = folder.glob("*.safetensors")
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def save(tensors, path, metadata=None):
    if path.suffix == ".safetensors":
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    else:
        torch.save({"state_dict": tensors, "global_step": 7}, path)
    return path


def _renamed(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def original_unet_name(name, names):
    """For the tiny UNets, which have one layer a block. `names` are all of the UNet's tensors."""

    def upsampler(match):
        has_attention = f"up_blocks.{match[1]}.attentions.0.norm.weight" in names
        return f"output_blocks.{2 * int(match[1]) + 1}.{1 + has_attention}"

    if ".resnets." in name:
        inner = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
        inner |= {"norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection"}
        name = _renamed(name, inner.items())
    kind = int("attentions" in name)
    rules = [
        (r"down_blocks\.(\d)\.downsamplers\.0\.conv", lambda m: f"input_blocks.{2 * int(m[1]) + 2}.0.op"),
        (r"down_blocks\.(\d)\.\w+\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{kind}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", upsampler),
        (r"up_blocks\.(\d)\.\w+\.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.{kind}"),
        (r"mid_block\.\w+\.(\d)", lambda m: f"middle_block.{2 * int(m[1]) + kind}"),
        (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        (r"add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
    ]
    return _renamed(name, rules)


def original_vae(folder):
    rules = [
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda m: f"up.{3 - int(m[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"samplers\.0", "sample"),
        (r"to_out\.0", "proj_out"),
        ("to_|group_|conv_(?=norm_out)", ""),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
    ]
    return {
        _renamed(name, rules): tensor[..., None, None] if tensor.ndim == 2 else tensor
        for name, tensor in weights_in(folder).items()
    }


def open_clip(tensors):
    rules = [
        (r"^text_model\.(embeddings\.)?", ""),
        (r"position_embedding\.weight", "positional_embedding"),
        (r"encoder\.layers", "transformer.resblocks"),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ]
    renamed = {_renamed(name, rules): tensor for name, tensor in tensors.items()}
    for name in [name for name in renamed if ".q_proj." in name]:
        parts = [renamed.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        renamed[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in renamed:
        renamed["text_projection"] = renamed.pop("text_projection.weight").T
    return renamed | {"logit_scale": torch.tensor(4.6)}


def original_checkpoint(folder):
    """The tensors of `tiny(family)` under the names of the official single files."""
    unet = weights_in(folder / "unet")
    parts = {
        "model.diffusion_model.": {original_unet_name(name, unet): tensor for name, tensor in unet.items()},
        "first_stage_model.": original_vae(folder / "vae"),
    }
    for position, encoder in enumerate(sorted(folder.glob("text_encoder*"))):
        root = f"conditioner.embedders.{position}" if "sdxl" in folder.name else "cond_stage_model"
        if "quick_gelu" in (encoder / "config.json").read_text():
            positions = {"text_model.embeddings.position_ids": torch.arange(77)[None]}
            parts[f"{root}.transformer."] = weights_in(encoder) | positions
        else:
            parts[f"{root}.model."] = open_clip(weights_in(encoder))
    return {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}


def with_ema(tensors):
    """Adds EMA weights that are 1.25 times the main ones."""
    unet = {name: tensor for name, tensor in tensors.items() if name.startswith("model.")}
    averaged = {"model_ema." + name[6:].replace(".", ""): tensor * 1.25 for name, tensor in unet.items()}
    return (
        tensors | averaged | {"model_ema.decay": torch.tensor(0.9), "model_ema.num_updates": torch.tensor(3)}
    )
