"""Narrow seeded pipelines of the transformer families, with upstream's structure and tensor names."""

import shutil

import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers.pre_tokenizers import ByteLevel

from tests import models
from tests.models import save_model, seeded_weights, write_json

PIPELINES = ("flux2-klein-4b", "z-image-turbo", "flux1-schnell", "flux1-dev", "sd35-medium", "sd35-large")

_QWEN_MERGES = ["c a", "ca t", "t h", "th e", "Ġ the"]
QWEN_VOCABULARY = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in _QWEN_MERGES)]
QWEN_ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>bot\n"
    "{% if enable_thinking is false %}<think></think>\n{% endif %}{% endif %}"
)
T5_PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁a", "▁the", "▁cat", *map(chr, range(33, 127))]

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 32,
    "intermediate_size": 64,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "vocab_size": 272,
}
T5 = {
    "architectures": ["T5EncoderModel"],
    "model_type": "t5",
    "d_model": 96,
    "d_ff": 128,
    "d_kv": 16,
    "num_heads": 4,
    "num_layers": 2,
    "feed_forward_proj": "gated-gelu",
    "dense_act_fn": "gelu_new",
    "is_gated_act": True,
    "tie_word_embeddings": False,
    "vocab_size": 128,
}
_CLIP_L, _CLIP_G = models.TEXT_ENCODERS["sdxl-base"].values()
_FLUX_ENCODERS = {"text_encoder": _CLIP_L, "text_encoder_2": T5}
_SD3_ENCODERS = {
    "text_encoder": _CLIP_L | {"architectures": ["CLIPTextModelWithProjection"]},
    "text_encoder_2": _CLIP_G,
    "text_encoder_3": T5,
}
TEXT_ENCODERS = {
    # Its pipeline reads the states after 9, 18 and 27 layers.
    "flux2-klein-4b": {
        "text_encoder": QWEN3 | {"num_hidden_layers": 29, "num_attention_heads": 2, "num_key_value_heads": 1}
    },
    "z-image-turbo": {"text_encoder": QWEN3},
    "flux1-schnell": _FLUX_ENCODERS,
    "flux1-dev": _FLUX_ENCODERS,
    "sd35-medium": _SD3_ENCODERS,
    "sd35-large": _SD3_ENCODERS,
}

_BLOCKS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "joint_attention_dim": 96}
_FLUX = _BLOCKS | {
    "_class_name": "FluxTransformer2DModel",
    "in_channels": 64,
    "num_single_layers": 2,
    "pooled_projection_dim": 32,
    "axes_dims_rope": [8, 12, 12],
    "guidance_embeds": False,
}
_SD3 = _BLOCKS | {
    "_class_name": "SD3Transformer2DModel",
    "caption_projection_dim": 64,
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "pooled_projection_dim": 32 + 40,
    "pos_embed_max_size": 48,
    "qk_norm": "rms_norm",
    "sample_size": 8,
}
TRANSFORMERS = {
    "flux2-klein-4b": _BLOCKS
    | {
        "_class_name": "Flux2Transformer2DModel",
        "in_channels": 128,
        "num_single_layers": 2,
        "axes_dims_rope": [8, 8, 8, 8],
        "guidance_embeds": False,
    },
    "z-image-turbo": {
        "_class_name": "ZImageTransformer2DModel",
        "dim": 96,
        "n_heads": 3,
        "n_kv_heads": 3,
        "n_layers": 2,
        "n_refiner_layers": 1,
        "cap_feat_dim": 32,
        "axes_dims": [8, 12, 12],
        "axes_lens": [1536, 512, 512],
    },
    "flux1-schnell": _FLUX,
    "flux1-dev": _FLUX | {"guidance_embeds": True},
    "sd35-medium": _SD3 | {"dual_attention_layers": [0]},
    "sd35-large": _SD3,
}

_FLUX_VAE = models.VAE | {
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
_SD3_VAE = _FLUX_VAE | {"scaling_factor": 1.5305, "shift_factor": 0.0609}
VAES = {
    "flux2-klein-4b": models.VAE | {"_class_name": "AutoencoderKLFlux2", "latent_channels": 32},
    **dict.fromkeys(("z-image-turbo", "flux1-schnell", "flux1-dev"), _FLUX_VAE),
    **dict.fromkeys(("sd35-medium", "sd35-large"), _SD3_VAE),
}

_FLOW = {"_class_name": "FlowMatchEulerDiscreteScheduler", "num_train_timesteps": 1000, "shift": 3.0}
SCHEDULERS = dict.fromkeys(PIPELINES, _FLOW) | {
    "flux2-klein-4b": _FLOW | {"use_dynamic_shifting": True},
    "flux1-schnell": _FLOW | {"shift": 1.0},
    "flux1-dev": _FLOW | {"use_dynamic_shifting": True},
}
INDEXES = {
    "flux2-klein-4b": {"_class_name": "Flux2KleinPipeline", "is_distilled": True},
    "z-image-turbo": {"_class_name": "ZImagePipeline", "text_encoder": ["transformers", "Qwen3Model"]},
    **{name: {"_class_name": "FluxPipeline"} for name in ("flux1-schnell", "flux1-dev")},
    **{name: {"_class_name": "StableDiffusion3Pipeline"} for name in ("sd35-medium", "sd35-large")},
}


def _write_qwen3(folder, tokenizer, config, generator, dtype):
    weights = seeded_weights(
        lambda: transformers.Qwen3Model(transformers.Qwen3Config.from_dict(dict(config))), generator
    )
    save_model(
        folder, config, "model.safetensors", {f"model.{name}": t for name, t in weights.items()}, dtype
    )
    added = {
        str(number): {"content": token, "special": token.startswith("<|"), "normalized": False}
        for number, token in enumerate(QWEN_ADDED, len(QWEN_VOCABULARY))
    }
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "model_max_length": 131072,
        "added_tokens_decoder": added,
        "bos_token": None,
        "unk_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    write_json(tokenizer / "tokenizer_config.json", settings)
    write_json(tokenizer / "vocab.json", {token: index for index, token in enumerate(QWEN_VOCABULARY)})
    (tokenizer / "merges.txt").write_bytes("\n".join(["#version: 0.2", *_QWEN_MERGES, ""]).encode())
    (tokenizer / "chat_template.jinja").write_bytes(CHAT_TEMPLATE.encode())
    return "Qwen2TokenizerFast"


def _write_t5(folder, tokenizer, config, generator, dtype):
    weights = seeded_weights(
        lambda: transformers.T5EncoderModel(transformers.T5Config.from_dict(dict(config))), generator
    )
    weights.pop("encoder.embed_tokens.weight", None)
    # T5 does not scale its attention's scores; its trained queries are small instead.
    weights = {name: t / 4 if name.endswith(".q.weight") else t for name, t in weights.items()}
    save_model(folder, config, "model.safetensors", weights, dtype)
    pieces = [(piece, 0.0 if at < 3 else -5.0) for at, piece in enumerate(T5_PIECES)]
    transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512).save_pretrained(tokenizer)
    return "T5TokenizerFast"


def _write_clip(folder, tokenizer, config, generator, dtype):
    models.write_text_encoder(folder, config, generator, dtype)
    models.write_tokenizer(tokenizer, "!" if config is _CLIP_G else models.END)
    return "CLIPTokenizer"


_WRITERS = {"qwen3": _write_qwen3, "t5": _write_t5, "clip_text_model": _write_clip}


def make_pipeline(family, folder, seed=0, *, dtype=torch.float32, transformer=None):
    """Write one of `PIPELINES`. `transformer` overrides that config."""
    generator, denoiser = torch.Generator().manual_seed(seed), TRANSFORMERS[family] | (transformer or {})
    index = {"_diffusers_version": "0.37.0", "scheduler": ["diffusers", SCHEDULERS[family]["_class_name"]]}
    write_json(folder / "scheduler" / "scheduler_config.json", SCHEDULERS[family])
    for name, config in (("transformer", denoiser), ("vae", VAES[family])):
        models.write_diffusers_model(folder / name, config, generator, dtype)
        index[name] = ["diffusers", config["_class_name"]]
    for name, config in TEXT_ENCODERS[family].items():
        tokenizer = name.replace("text_encoder", "tokenizer")
        write = _WRITERS[config["model_type"]]
        index[tokenizer] = [
            "transformers",
            write(folder / name, folder / tokenizer, config, generator, dtype),
        ]
        index[name] = ["transformers", config["architectures"][0]]
    write_json(folder / "model_index.json", index | INDEXES[family])
    return folder


def make_with_flan_t5(folder):
    """This downloads 1 GB. The model has the architecture of T5-XXL, and activations as large."""
    make_pipeline("flux1-schnell", folder, transformer={"joint_attention_dim": 768})
    parts = {
        "text_encoder_2": ["config.json", "model.safetensors"],
        "tokenizer_2": ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
    }
    for part, files in parts.items():
        shutil.rmtree(folder / part)
        snapshot_download("google/flan-t5-base", allow_patterns=files, local_dir=folder / part)
    return folder
