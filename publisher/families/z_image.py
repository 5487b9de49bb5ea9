"""Z-Image."""

from publisher.families import flux1
from publisher.families.family import Architecture, CardSampling, Family, Pipelines, Relative
from publisher.families.slots import PLAIN_VAES, QWEN3, TEXT_ENCODER

_Z_IMAGE = Architecture(
    name="z-image",
    title="Z-Image",
    pipelines=Pipelines(
        by_task={
            "text-to-image": "ZImagePipeline",
            "image-to-image": "ZImageImg2ImgPipeline",
            "inpainting": "ZImageInpaintPipeline",
        },
        controlled={},
        classes={
            "text_encoder": QWEN3[::-1],
            "transformer": ("ZImageTransformer2DModel",),
            "vae": PLAIN_VAES,
        },
        prompt_encoder=TEXT_ENCODER,
        hub_tag="z-image",
        matches_flow=True,
        is_in_optimum_onnx=False,
        batches_guidance=False,
        text_layers=(-2,),
    ),
    latent_space=flux1.LATENTS,
    networks={"text_encoder": 4022.5, "transformer": 6154.9, "vae": 83.8},
    context_width=2560,
    prompt_length=0,
    long_prompt_length=512,
    marks={"_class_name": "ZImageTransformer2DModel"},
    clip_skip=2,
    name_pattern="z.?image",
    unread={"text_encoder": 100.9},
)
_BASE = Relative(
    "the undistilled Z-Image",
    r"^z.?image(.base)?(.(bf16|fp?\d+|q\d)\w*)?(\.safetensors|\.gguf)?$",
    scheduler={"shift": 6.0},
)
FAMILIES = (
    Family(
        name="z-image-turbo",
        title="Z-Image Turbo",
        architecture=_Z_IMAGE,
        repo="Tongyi-MAI/Z-Image-Turbo",
        revision="f332072aa78be7aecdf3ee76d5c247082da564a6",
        license="apache-2.0",
        sampling=CardSampling(8, 0, {"shift": 3}),
        relatives=(_BASE,),
        marks={},
        files=("2407613050b809ffdff18a4ac99af83ea6b95443ecebdf80e064a79c825574a6",),
    ),
)
