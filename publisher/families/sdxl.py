"""Stable Diffusion XL and its refiner."""

from dataclasses import replace

from publisher.families import sd1
from publisher.families.family import Architecture, Family, LatentSpace, Pipelines
from publisher.families.slots import PROJECTING_CLIP, TEXT_ENCODER_2

_PIPELINES = Pipelines(
    by_task={
        "text-to-image": "StableDiffusionXLPipeline",
        "image-to-image": "StableDiffusionXLImg2ImgPipeline",
        "inpainting": "StableDiffusionXLInpaintPipeline",
    },
    controlled={
        "text-to-image": "StableDiffusionXLControlNetPipeline",
        "image-to-image": "StableDiffusionXLControlNetImg2ImgPipeline",
        "inpainting": "StableDiffusionXLControlNetInpaintPipeline",
    },
    classes={**sd1.PIPELINES.classes, "text_encoder_2": (PROJECTING_CLIP,)},
    prompt_encoder=TEXT_ENCODER_2,
    hub_tag="stable-diffusion-xl",
    reads_hidden_states=True,
    normalizes_latents=True,
    has_refiner=True,
)

_LATENTS = LatentSpace(
    title="SDXL",
    repo="stabilityai/sdxl-vae",
    pixels_per_latent=8,
    scaling_factor=0.13025,
    tiny=("taesdxl", "ff4824aca94dd6111e0340fa749347fb74101060d9712cb5ef1ca8f1cf17502f"),
    post_quant_conv=(
        *(-0.3021, -0.4248, 0.1448, 0.3891, -0.2475, 0.0104, 0.1011, -0.4422),
        *(-0.2848, -0.0360, -0.5921, 0.1514, 0.3191, -0.4417, -0.2182, -0.2157),
    ),
)

_BASE = Architecture(
    name="sdxl-base",
    title="Stable Diffusion XL",
    pipelines=_PIPELINES,
    latent_space=_LATENTS,
    networks={"text_encoder": 123.1, "text_encoder_2": 694.7, "unet": 2567.5, "vae": 83.7},
    context_width=2048,
    prompt_length=77,
    marks={"addition_embed_type": "text_time", "text_encoder": True},
    clip_skip=2,
)

_REFINER = replace(
    _BASE,
    name="sdxl-refiner",
    title="Stable Diffusion XL refiner",
    networks={"text_encoder_2": 694.7, "unet": 2259.5, "vae": 83.7},
    context_width=1280,
    marks={"addition_embed_type": "text_time", "text_encoder": False},
)

FAMILIES = (
    Family(
        name="sdxl-base",
        title="Stable Diffusion XL",
        architecture=_BASE,
        repo="stabilityai/stable-diffusion-xl-base-1.0",
        revision="462165984030d82259a11f4367a4eed129e94a7b",
        license="openrail++",
        marks={},
        files=("31e35c80fc4829d14f90153f4c74cd59c90b779f6afe05a74cd6120b893f7e5b",),
    ),
    Family(
        name="sdxl-refiner",
        title="Stable Diffusion XL refiner",
        architecture=_REFINER,
        repo="stabilityai/stable-diffusion-xl-refiner-1.0",
        revision="5d4cfe854c9a9a87939ff3653551c2b3c99a4356",
        license="openrail++",
        marks={},
        files=("7440042bbdc8a24813002c09b6b69b64dc90fded4472613437b7f55f9b7d9c5f",),
    ),
)
