"""Stable Diffusion 3.5 medium and large."""

from dataclasses import replace

from publisher.families.family import Architecture, Family, LatentSpace, Pipelines
from publisher.families.slots import TEXT_ENCODER_2

_MEDIUM_REPO, _LARGE_REPO = (f"stabilityai/stable-diffusion-3.5-{size}" for size in ("medium", "large"))
_ENCODERS = {"text_encoder": 123.7, "text_encoder_2": 694.7, "text_encoder_3": 4762.3}
_MEDIUM = Architecture(
    name="sd35-medium",
    title="Stable Diffusion 3.5 medium",
    pipelines=Pipelines(
        by_task={
            "text-to-image": "StableDiffusion3Pipeline",
            "image-to-image": "StableDiffusion3Img2ImgPipeline",
        },
        controlled={},
        prompt_encoder=TEXT_ENCODER_2,
        hub_tag="stable-diffusion-3",
        reads_hidden_states=True,
        matches_flow=True,
    ),
    latent_space=LatentSpace(
        title="Stable Diffusion 3", repo=_MEDIUM_REPO, pixels_per_latent=8, scaling_factor=1.5305
    ),
    networks={**_ENCODERS, "transformer": 2469.7, "vae": 83.8},
    context_width=4096,
    prompt_length=77,
    long_prompt_length=256,
    marks={"_class_name": "SD3Transformer2DModel"},
    clip_skip=2,
)
_LARGE = replace(
    _MEDIUM,
    name="sd35-large",
    title="Stable Diffusion 3.5 large",
    networks={**_ENCODERS, "transformer": 8146.3, "vae": 83.8},
    marks={**_MEDIUM.marks, "num_layers": 38},
)
FAMILIES = tuple(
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
    )
    for architecture, repo, revision, file in (
        (
            _MEDIUM,
            _MEDIUM_REPO,
            "b940f670f0eda2d07fbb75229e779da1ad11eb80",
            "11fe06e22364b823dfeedc275912336b932b32a293a0b2f35ffac071990cc4de",
        ),
        (
            _LARGE,
            _LARGE_REPO,
            "ceddf0a7fdf2064ea28e2213e3b84e4afa170a0f",
            "ffef7a279d9134626e6ce0d494fba84fc1c7e720b3c7df2d19a09dc3796d8f93",
        ),
    )
)
