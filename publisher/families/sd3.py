"""Stable Diffusion 3.5 medium and large, and the earlier 3 medium."""

from dataclasses import replace

from publisher.families.family import Architecture, CardSampling, Family, LatentSpace, Pipelines, Relative
from publisher.families.slots import PLAIN_VAES, PROJECTING_CLIP, T5, TEXT_ENCODER_2

_MEDIUM_REPO, _LARGE_REPO = (f"stabilityai/stable-diffusion-3.5-{size}" for size in ("medium", "large"))
_ENCODERS = {"text_encoder": 123.7, "text_encoder_2": 694.7, "text_encoder_3": 4762.3}
_MEDIUM = Architecture(
    name="sd35-medium",
    title="Stable Diffusion 3.5 medium",
    pipelines=Pipelines(
        by_task={
            "text-to-image": "StableDiffusion3Pipeline",
            "image-to-image": "StableDiffusion3Img2ImgPipeline",
            "inpainting": "StableDiffusion3InpaintPipeline",
        },
        controlled={},
        classes={
            "text_encoder": (PROJECTING_CLIP,),
            "text_encoder_2": (PROJECTING_CLIP,),
            "text_encoder_3": (T5,),
            "transformer": ("SD3Transformer2DModel",),
            "vae": PLAIN_VAES,
        },
        prompt_encoder=TEXT_ENCODER_2,
        hub_tag="stable-diffusion-3",
        reads_hidden_states=True,
        matches_flow=True,
        optional_encoders=("text_encoder_3",),
    ),
    latent_space=LatentSpace(
        title="Stable Diffusion 3",
        repo=_MEDIUM_REPO,
        pixels_per_latent=8,
        scaling_factor=1.5305,
        tiny=("taesd3", ""),
        files=("8f53304a79335b55e13ec50f63e5157fee4deb2f30d5fae0654e2b2653c109dc",),
        words=("sd3", "sd35"),
    ),
    networks={**_ENCODERS, "transformer": 2469.7, "vae": 83.8},
    context_width=4096,
    prompt_length=77,
    long_prompt_length=256,
    marks={"_class_name": "SD3Transformer2DModel", "qk_norm": True, "dual_attention_layers": True},
    clip_skip=2,
    name_pattern="(sd|diffusion).?3.?5(?!.*large)",
)
_LARGE = replace(
    _MEDIUM,
    name="sd35-large",
    title="Stable Diffusion 3.5 large",
    networks={**_ENCODERS, "transformer": 8146.3, "vae": 83.8},
    marks={**_MEDIUM.marks, "dual_attention_layers": False},
    name_pattern="(sd|diffusion).?3.?5.*large",
)
_EARLIER_REPO = "stabilityai/stable-diffusion-3-medium-diffusers"
_EARLIER = Family(
    name="sd3-medium",
    title="Stable Diffusion 3 medium",
    architecture=replace(
        _MEDIUM,
        name="sd3-medium",
        title="Stable Diffusion 3 medium",
        networks={**_ENCODERS, "transformer": 2085.0, "vae": 83.8},
        marks={"_class_name": "SD3Transformer2DModel", "qk_norm": False},
        name_pattern="(sd|diffusion).?3.?medium",
    ),
    repo=_EARLIER_REPO,
    revision="ea42f8cef0f178587cf766dc8129abd379c90671",
    license="other",
    license_name="stabilityai-nc-research-community",
    license_link=f"https://huggingface.co/{_EARLIER_REPO}/blob/main/LICENSE",
    is_gated=True,
    is_non_commercial=True,
    marks={},
    files=(),
)
_TURBO = Relative("Stable Diffusion 3.5 large turbo", r"3.?5.large.turbo", sampling=CardSampling(4, 0))
_CURRENT = tuple(
    Family(
        name=architecture.name,
        title=architecture.title,
        architecture=architecture,
        repo=repo,
        revision=revision,
        license="other",
        license_name="stabilityai-ai-community",
        license_link=f"https://huggingface.co/{repo}/blob/main/LICENSE.md",
        is_gated=True,
        marks={},
        files=(file,),
        sampling=sampling,
        relatives=(_TURBO,) if architecture is _LARGE else (),
    )
    for architecture, repo, revision, file, sampling in (
        (
            _MEDIUM,
            _MEDIUM_REPO,
            "b940f670f0eda2d07fbb75229e779da1ad11eb80",
            "11fe06e22364b823dfeedc275912336b932b32a293a0b2f35ffac071990cc4de",
            CardSampling(40, 4.5),
        ),
        (
            _LARGE,
            _LARGE_REPO,
            "ceddf0a7fdf2064ea28e2213e3b84e4afa170a0f",
            "ffef7a279d9134626e6ce0d494fba84fc1c7e720b3c7df2d19a09dc3796d8f93",
            CardSampling(28, 3.5),
        ),
    )
)
FAMILIES = (*_CURRENT, _EARLIER)
