"""FLUX.1 schnell and dev."""

from publisher.families.family import Architecture, CardSampling, Family, LatentSpace, Pipelines
from publisher.families.slots import CLIP, PLAIN_VAES, T5, TEXT_ENCODER_2

_SCHNELL = "black-forest-labs/FLUX.1-schnell"
LATENTS = LatentSpace(
    title="FLUX.1 and Z-Image",
    repo=_SCHNELL,
    pixels_per_latent=8,
    scaling_factor=0.3611,
    tiny=("taef1", ""),
    files=(
        "afc8e28272cd15db3919bacdb6918ce9c1ed22e96cb12c4d5ed0fba823529e38",
        "f5b59a26851551b67ae1fe58d32e76486e1e812def4696a4bea97f16604d40a3",
    ),
    words=("ae", "flux", "flux1"),
)
_FLUX1 = Architecture(
    name="flux1",
    title="FLUX.1",
    pipelines=Pipelines(
        by_task={
            "text-to-image": "FluxPipeline",
            "image-to-image": "FluxImg2ImgPipeline",
            "inpainting": "FluxInpaintPipeline",
        },
        controlled={},
        classes={
            "text_encoder": (CLIP,),
            "text_encoder_2": (T5,),
            "transformer": ("FluxTransformer2DModel",),
            "vae": PLAIN_VAES,
        },
        prompt_encoder=TEXT_ENCODER_2,
        hub_tag="flux",
        matches_flow=True,
        batches_guidance=False,
    ),
    latent_space=LATENTS,
    networks={"text_encoder": 123.1, "text_encoder_2": 4762.3, "transformer": 11901.4, "vae": 83.8},
    context_width=4096,
    prompt_length=77,
    long_prompt_length=512,
    marks={"_class_name": "FluxTransformer2DModel"},
    clip_skip=1,
    name_pattern="flux(?!.?2)",
)
FAMILIES = (
    Family(
        name="flux1-schnell",
        title="FLUX.1 schnell",
        architecture=_FLUX1,
        repo=_SCHNELL,
        revision="741f7c3ce8b383c54771c7003378a50191e9efe9",
        license="apache-2.0",
        is_gated=True,
        sampling=CardSampling(4, 0),
        card_prompt_length=256,
        marks={},
        files=("9403429e0052277ac2a87ad800adece5481eecefd9ed334e1f348723621d2a0a",),
    ),
    Family(
        name="flux1-dev",
        title="FLUX.1 dev",
        architecture=_FLUX1,
        repo="black-forest-labs/FLUX.1-dev",
        revision="3de623fc3c33e44ffbe2bad470d0f45bccf2eb21",
        license="other",
        license_name="flux-1-dev-non-commercial-license",
        license_link="https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md",
        is_gated=True,
        is_non_commercial=True,
        sampling=CardSampling(28, 3.5),
        marks={"guidance_embeds": True},
        files=("4610115bb0c89560703c892c59ac2742fa821e60ef5871b33493ba544683abd7",),
    ),
)
