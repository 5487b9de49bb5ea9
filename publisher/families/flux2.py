"""FLUX.2 klein."""

from dataclasses import replace

from publisher.families.family import Architecture, CardSampling, Family, LatentSpace, Pipelines, Relative
from publisher.families.slots import QWEN3, TEXT_ENCODER

_REPO, _REPO_9B = (f"black-forest-labs/FLUX.2-klein-{size}" for size in ("4B", "9B"))
_KLEIN = Architecture(
    name="flux2-klein",
    title="FLUX.2 klein",
    pipelines=Pipelines(
        by_task={
            "text-to-image": "Flux2KleinPipeline",
            "image-to-image": "Flux2KleinPipeline",
            "inpainting": "Flux2KleinInpaintPipeline",
        },
        controlled={},
        classes={
            "text_encoder": QWEN3,
            "transformer": ("Flux2Transformer2DModel",),
            "vae": ("AutoencoderKLFlux2",),
        },
        prompt_encoder=TEXT_ENCODER,
        hub_tag="flux2",
        matches_flow=True,
        is_in_optimum_onnx=False,
        batches_guidance=False,
        text_layers=(9, 18, 27),
    ),
    latent_space=LatentSpace(title="FLUX.2", repo=_REPO, pixels_per_latent=8, scaling_factor=1),
    networks={"text_encoder": 4022.5, "transformer": 3875.5, "vae": 84.0},
    context_width=7680,
    prompt_length=0,
    long_prompt_length=512,
    marks={"_class_name": "Flux2Transformer2DModel"},
    clip_skip=1,
    name_pattern="klein|flux.?2",
    unread={"text_encoder": 908.4},
)
_KLEIN_9B = replace(
    _KLEIN,
    name="flux2-klein-9b",
    title="FLUX.2 klein 9B",
    networks={"text_encoder": 8190.7, "transformer": 9078.6, "vae": 84.0},
    context_width=12288,
    name_pattern="klein.*9b",
    unread={"text_encoder": 2358.8},
    marks={**_KLEIN.marks, "joint_attention_dim": 12288},
)
_DISTILLED = CardSampling(4, 1, {"is_distilled": True})
_BASE = Relative("the undistilled FLUX.2 klein base", r"klein[-_ ]base", index={"is_distilled": False})
FAMILIES = (
    Family(
        name="flux2-klein-4b",
        title="FLUX.2 klein 4B",
        architecture=_KLEIN,
        repo=_REPO,
        revision="e7b7dc27f91deacad38e78976d1f2b499d76a294",
        license="apache-2.0",
        sampling=_DISTILLED,
        relatives=(_BASE,),
        marks={},
        files=("ec3d4e733a771f61c052fb4856c48b336c55eaf2c65487c2a1faeb9bbda7a343",),
    ),
    Family(
        name="flux2-klein-9b",
        title=_KLEIN_9B.title,
        architecture=_KLEIN_9B,
        repo=_REPO_9B,
        revision="92196c8e11f7b6cf2b7493e037d8c5345c559216",
        license="other",
        license_name="flux-non-commercial-license",
        license_link=f"https://huggingface.co/{_REPO_9B}/blob/main/LICENSE.md",
        is_gated=True,
        is_non_commercial=True,
        sampling=_DISTILLED,
        relatives=(_BASE,),
        marks={},
        files=(),
    ),
)
