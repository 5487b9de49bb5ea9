"""The places in a pipeline that hold a network, and the graphs that are made from each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

# What a graph does in a pipeline. Shared code asks for a role, because names differ between families.
Role = Literal[
    "text_encoder", "denoiser", "controlled_denoiser", "control", "encoder", "decoder", "safety_checker"
]


@dataclass(frozen=True)
class Slot:
    """`name` is the network's folder in a diffusers pipeline, and `classes` are those that may fill it.

    `components` names the folder that each of its graphs has in an artifact.
    """

    name: str
    classes: tuple[str, ...]
    components: Mapping[Role, str]
    tokenizer: str | None = None


CLIP, PROJECTING_CLIP, T5 = "CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel"
QWEN3 = ("Qwen3ForCausalLM", "Qwen3Model")
CLIP_TOKENIZER, QWEN_TOKENIZER, T5_TOKENIZER = "CLIPTokenizer", "Qwen2TokenizerFast", "T5TokenizerFast"
# For each class of text encoder, its tokenizer's, by a name that transformers 4 and 5 both know.
TOKENIZER_CLASS = {
    **dict.fromkeys((CLIP, PROJECTING_CLIP), CLIP_TOKENIZER),
    **dict.fromkeys(QWEN3, QWEN_TOKENIZER),
    T5: T5_TOKENIZER,
}

TEXT_ENCODER = Slot(
    "text_encoder", (CLIP, PROJECTING_CLIP, *QWEN3), {"text_encoder": "text_encoder"}, tokenizer="tokenizer"
)
TEXT_ENCODER_2 = Slot(
    "text_encoder_2", (PROJECTING_CLIP, T5), {"text_encoder": "text_encoder_2"}, tokenizer="tokenizer_2"
)
TEXT_ENCODER_3 = Slot("text_encoder_3", (T5,), {"text_encoder": "text_encoder_3"}, tokenizer="tokenizer_3")
# Its second graph takes the ControlNets' residuals. OnnxStack looks for that one under `controlnet`.
UNET = Slot("unet", ("UNet2DConditionModel",), {"denoiser": "unet", "controlled_denoiser": "controlnet"})
TRANSFORMER = Slot(
    "transformer",
    (
        "Flux2Transformer2DModel",
        "ZImageTransformer2DModel",
        "FluxTransformer2DModel",
        "SD3Transformer2DModel",
    ),
    {"denoiser": "transformer"},
)
TINY_VAE = "AutoencoderTiny"
# The autoencoders that all but FLUX.2 can use.
PLAIN_VAES = ("AutoencoderKL", TINY_VAE)
VAE = Slot(
    "vae",
    (*PLAIN_VAES, "AutoencoderKLFlux2"),
    {"encoder": "vae_encoder", "decoder": "vae_decoder"},
)
SAFETY_CHECKER = Slot(
    "safety_checker", ("StableDiffusionSafetyChecker",), {"safety_checker": "safety_checker"}
)
# A recipe adds any number of these. The name that it gives each completes the component's.
CONTROLNETS = Slot("controlnets", ("ControlNetModel",), {"control": "controlnet_"})

# Those that a source can fill, in the order in which they are built and listed.
SLOTS = {
    slot.name: slot
    for slot in (TEXT_ENCODER, TEXT_ENCODER_2, TEXT_ENCODER_3, UNET, TRANSFORMER, VAE, SAFETY_CHECKER)
}
# Those for which a recipe can name another network.
SWAPPABLE = tuple(name for name in SLOTS if name != SAFETY_CHECKER.name)
