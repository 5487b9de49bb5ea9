"""Tiny seeded models in diffusers layout, with upstream's structure and tensor names."""

import json
import string

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file

PIPELINES = ("sd15", "sd15-inpaint", "sd21", "sdxl-base", "sdxl-refiner")
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
UNET_FILE = f"unet/{DIFFUSERS_WEIGHTS}"

START, END = "<|startoftext|>", "<|endoftext|>"
_CHARACTERS = string.punctuation + string.digits + string.ascii_lowercase
_MERGES = ["c a", "ca t</w>", "o f</w>", "t h", "th e</w>"]
# As in CLIP's vocabulary, "!" is 0 (SD2's padding) and the end token has the highest id.
VOCABULARY = [
    *_CHARACTERS,
    *(f"{character}</w>" for character in _CHARACTERS),
    *(merge.replace(" ", "") for merge in _MERGES),
    START,
    END,
]


def _unet(attention, **overrides):
    """`attention` says for each level whether it has transformers."""
    prefixes = ["CrossAttn" if level else "" for level in attention]
    return {
        "_class_name": "UNet2DConditionModel",
        "block_out_channels": [32, 64, 64],
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in prefixes],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 2,
        "cross_attention_dim": 32,
        "in_channels": 4,
        "out_channels": 4,
        "sample_size": 8,
    } | overrides


_XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "attention_head_dim": [2, 4, 4],
    "use_linear_projection": True,
    "upcast_attention": None,
}
UNETS = {
    "sd15": _unet([1, 1, 0]),
    "sd15-inpaint": _unet([1, 1, 0], in_channels=9),
    "sd21": _unet(
        [1, 1, 0],
        attention_head_dim=[2, 4, 4],
        cross_attention_dim=48,
        use_linear_projection=True,
        upcast_attention=True,
    ),
    "sdxl-base": _unet(
        [0, 1, 1],
        **_XL,
        cross_attention_dim=32 + 48,
        projection_class_embeddings_input_dim=40 + 6 * 8,
        transformer_layers_per_block=[1, 1, 2],
    ),
    "sdxl-refiner": _unet(
        [0, 1, 0],
        **_XL,
        cross_attention_dim=48,
        projection_class_embeddings_input_dim=40 + 5 * 8,
        transformer_layers_per_block=2,
    ),
}

VAE = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [16, 16, 32, 32],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 4,
    "sample_size": 64,
}
_XL_VAE = {"scaling_factor": 0.13025, "force_upcast": True}

_CLIP = {
    "architectures": ["CLIPTextModel"],
    "model_type": "clip_text_model",
    "hidden_act": "quick_gelu",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "projection_dim": 32,
    "max_position_embeddings": 77,
    "vocab_size": len(VOCABULARY),
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
_OPEN_CLIP = _CLIP | {"hidden_act": "gelu", "hidden_size": 48, "num_attention_heads": 3, "projection_dim": 40}
_PROJECTED = _OPEN_CLIP | {"architectures": ["CLIPTextModelWithProjection"]}
TEXT_ENCODERS = {
    "sd15": {"text_encoder": _CLIP},
    "sd15-inpaint": {"text_encoder": _CLIP},
    "sd21": {"text_encoder": _OPEN_CLIP},
    "sdxl-base": {"text_encoder": _CLIP, "text_encoder_2": _PROJECTED},
    "sdxl-refiner": {"text_encoder_2": _PROJECTED},
}

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
SAFETY_CHECKER = {
    "architectures": ["StableDiffusionSafetyChecker"],
    "model_type": "clip",
    "projection_dim": 24,
    "text_config": _TOWER,
    "vision_config": _TOWER | {"image_size": 32, "patch_size": 8},
}
FEATURE_EXTRACTOR = {
    "feature_extractor_type": "CLIPFeatureExtractor",
    "crop_size": 32,
    "size": 32,
    "resample": 3,
    "do_center_crop": True,
    "do_normalize": True,
    "do_resize": True,
    "image_mean": [0.48, 0.46, 0.41],
    "image_std": [0.27, 0.26, 0.28],
}

_SCHEDULE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "num_train_timesteps": 1000,
    "clip_sample": False,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
}
_EULER = {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading"}
SCHEDULERS = {
    "sd15": {"_class_name": "PNDMScheduler"},
    "sd15-inpaint": {"_class_name": "DDIMScheduler"},
    "sd21": {"_class_name": "DDIMScheduler", "prediction_type": "v_prediction"},
    "sdxl-base": _EULER,
    "sdxl-refiner": _EULER,
}

_ABSENT = [None, None]
_UNCHECKED = {"safety_checker": _ABSENT, "feature_extractor": _ABSENT, "requires_safety_checker": False}
INDEXES = {
    "sd15": {"_class_name": "StableDiffusionPipeline", **_UNCHECKED},
    "sd15-inpaint": {"_class_name": "StableDiffusionInpaintPipeline", **_UNCHECKED},
    "sd21": {"_class_name": "StableDiffusionPipeline", **_UNCHECKED},
    "sdxl-base": {"_class_name": "StableDiffusionXLPipeline", "force_zeros_for_empty_prompt": True},
    "sdxl-refiner": {
        "_class_name": "StableDiffusionXLImg2ImgPipeline",
        "force_zeros_for_empty_prompt": False,
        "requires_aesthetics_score": True,
        "text_encoder": _ABSENT,
        "tokenizer": _ABSENT,
    },
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def seeded_weights(make_module, generator):
    """Activations stay near 1, and no two tensors are equal, so a misplaced one changes the output."""
    with torch.device("meta"):
        module = make_module()
    weights = {}
    stored = module.state_dict()
    buffers = {name: each for name, each in module.named_buffers() if name in stored}
    for name, parameter in [*module.named_parameters(), *buffers.items()]:
        noise = torch.randn(parameter.shape, generator=generator)
        if name in buffers:
            weights[name] = (noise.abs() + 0.5 if name.endswith("var") else noise / 2).to(parameter.dtype)
        elif parameter.ndim > 1:
            weights[name] = noise / parameter[0].numel() ** 0.5
        else:
            weights[name] = noise / 20 + (1 if name.endswith(("weight", "_weights")) else 0)
    return weights


def save_model(folder, config, file_name, weights, dtype):
    write_json(folder / "config.json", config)
    save_file(
        {name: t.to(dtype) if t.is_floating_point() else t for name, t in weights.items()},
        folder / file_name,
        {"format": "pt"},
    )


def write_diffusers_model(folder, config, generator, dtype):
    model_class = getattr(diffusers, config["_class_name"])
    weights = seeded_weights(lambda: model_class.from_config(config), generator)
    save_model(folder, config | {"_diffusers_version": "0.19.0"}, DIFFUSERS_WEIGHTS, weights, dtype)


def _nested(weights, prefix, outside):
    """Upstream's files keep a level of nesting that transformers' modules have lost."""
    return {name if name.startswith(outside) else prefix + name: t for name, t in weights.items()}


def write_text_encoder(folder, config, generator, dtype):
    model_class = getattr(transformers, config["architectures"][0])
    weights = seeded_weights(lambda: model_class(transformers.CLIPTextConfig.from_dict(config)), generator)
    save_model(folder, config, "model.safetensors", _nested(weights, "text_model.", "text_"), dtype)


def _write_safety_checker(folder, generator, dtype):
    config = transformers.CLIPConfig.from_dict(dict(SAFETY_CHECKER))
    weights = seeded_weights(lambda: StableDiffusionSafetyChecker(config), generator)
    outside = ("vision_model.vision_model.", "visual_", "concept_", "special_")
    save_model(folder, SAFETY_CHECKER, "model.safetensors", _nested(weights, "vision_model.", outside), dtype)


def write_tokenizer(folder, pad_token):
    tokens = {"bos_token": START, "eos_token": END, "unk_token": END, "pad_token": END}
    config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "do_lower_case": True}
    write_json(folder / "tokenizer_config.json", config | tokens)
    # As upstream, only this file knows that SD2 and SDXL's second tokenizer pad with "!".
    write_json(folder / "special_tokens_map.json", tokens | {"pad_token": pad_token})
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(VOCABULARY)})
    (folder / "merges.txt").write_bytes("\n".join(["#version: 0.2", *_MERGES, ""]).encode())


def make_vae(folder, seed=0, *, dtype=torch.float32, **config):
    """Write a lone VAE; keywords override its config."""
    write_diffusers_model(folder, VAE | config, torch.Generator().manual_seed(seed), dtype)
    return folder


def make_pipeline(family, folder, seed=0, *, dtype=torch.float32, unet=None, vae=None, safety_checker=None):
    """Write one of `PIPELINES`. `unet` and `vae` override those configs; sd15 alone has a safety checker.

    The concept thresholds are near 1, so the checker flags nothing.
    """
    generator = torch.Generator().manual_seed(seed)
    scheduler = _SCHEDULE | SCHEDULERS[family]
    index = INDEXES[family] | {
        "_diffusers_version": "0.19.0",
        "scheduler": ["diffusers", scheduler["_class_name"]],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    write_diffusers_model(folder / "unet", UNETS[family] | (unet or {}), generator, dtype)
    vae_config = VAE | (_XL_VAE if family.startswith("sdxl") else {}) | (vae or {})
    write_diffusers_model(folder / "vae", vae_config, generator, dtype)
    for name, config in TEXT_ENCODERS[family].items():
        tokenizer = name.replace("text_encoder", "tokenizer")
        write_text_encoder(folder / name, config, generator, dtype)
        write_tokenizer(folder / tokenizer, END if config is _CLIP else "!")
        index[name] = ["transformers", config["architectures"][0]]
        index[tokenizer] = ["transformers", "CLIPTokenizer"]
    if family == "sd15" if safety_checker is None else safety_checker:
        _write_safety_checker(folder / "safety_checker", generator, dtype)
        write_json(folder / "feature_extractor" / "preprocessor_config.json", FEATURE_EXTRACTOR)
        index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
        index["feature_extractor"] = ["transformers", "CLIPImageProcessor"]
        index["requires_safety_checker"] = True
    write_json(folder / "model_index.json", index)
    return folder


def make_controlnet(family, folder, seed=5, **overrides):
    """Write a ControlNet for one of `PIPELINES`; keywords override its config."""
    unused = ("up_block_types", "out_channels", "sample_size")
    config = {name: value for name, value in UNETS[family].items() if name not in unused} | {
        "_class_name": "ControlNetModel",
        "in_channels": 4,
        "conditioning_embedding_out_channels": [4, 8, 8, 16],
    }
    write_diffusers_model(folder, config | overrides, torch.Generator().manual_seed(seed), torch.float32)
    return folder


def make_tiny_autoencoder(folder, seed=9, **config):
    """Write a TAESD. With no keywords it has the real one's size, as a lone file must."""
    config = {"_class_name": "AutoencoderTiny"} | config
    write_diffusers_model(folder, config, torch.Generator().manual_seed(seed), torch.float32)
    return folder
