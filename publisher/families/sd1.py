"""Stable Diffusion 1."""

from publisher.families.family import Architecture, Family, LatentSpace, Pipelines
from publisher.families.slots import CLIP, PLAIN_VAES, PROJECTING_CLIP, SAFETY_CHECKER, TEXT_ENCODER, UNET

PIPELINES = Pipelines(
    by_task={
        "text-to-image": "StableDiffusionPipeline",
        "image-to-image": "StableDiffusionImg2ImgPipeline",
        "inpainting": "StableDiffusionInpaintPipeline",
        "editing": "StableDiffusionInstructPix2PixPipeline",
    },
    controlled={
        "text-to-image": "StableDiffusionControlNetPipeline",
        "image-to-image": "StableDiffusionControlNetImg2ImgPipeline",
        "inpainting": "StableDiffusionControlNetInpaintPipeline",
    },
    classes={
        "text_encoder": (CLIP, PROJECTING_CLIP),
        "unet": UNET.classes,
        "vae": PLAIN_VAES,
        "safety_checker": SAFETY_CHECKER.classes,
    },
    prompt_encoder=TEXT_ENCODER,
    hub_tag="stable-diffusion",
    others={
        "LatentConsistencyModelPipeline": "text-to-image",
        "LatentConsistencyModelImg2ImgPipeline": "image-to-image",
    },
    has_safety_checker=True,
    repairs_scheduler=("text-to-image", "image-to-image", "inpainting"),
)

LATENTS = LatentSpace(
    title="Stable Diffusion 1 and 2",
    repo="stabilityai/sd-vae-ft-mse",
    pixels_per_latent=8,
    scaling_factor=0.18215,
    tiny=("taesd", "db169d69145ec4ff064e49d99c95fa05d3eb04ee453de35824a6d0f325513549"),
    post_quant_conv=(
        *(-0.3498, -0.2809, 0.0461, 0.3886, -0.0985, -0.0287, 0.0560, -0.3392),
        *(-0.2296, -0.0335, -0.4709, 0.2598, 0.2515, -0.2746, -0.0686, -0.2167),
    ),
)

_SD1 = Architecture(
    name="sd1",
    title="Stable Diffusion 1",
    pipelines=PIPELINES,
    latent_space=LATENTS,
    networks={"text_encoder": 123.1, "unet": 859.5, "vae": 83.7},
    context_width=768,
    prompt_length=77,
    marks={},
    clip_skip=1,
    # In fp16, in fp32, and with EMA weights too.
    file_sizes=(2.13e9, 3.85e9, 4.27e9, 7.7e9),
)

FAMILIES = (
    Family(
        name="sd14",
        title="Stable Diffusion 1.4",
        architecture=_SD1,
        repo="CompVis/stable-diffusion-v1-4",
        revision="133a221b8aa7292a167afc5127cb63fb5005638b",
        license="creativeml-openrail-m",
        marks=None,
        files=("fe4efff1e174c627256e44ec2991ba279b3816e364b49f9be2abc0b3ff3f8556",),
    ),
    Family(
        name="sd15",
        title="Stable Diffusion 1.5",
        architecture=_SD1,
        repo="stable-diffusion-v1-5/stable-diffusion-v1-5",
        revision="451f4fe16113bff5a5d2269ed5ad43b0592e9a14",
        license="creativeml-openrail-m",
        marks={},
        files=(
            "6ce0161689b3853acaa03779ec93eafe75a02f4ced659bee03f50797806fa2fa",
            "1a189f0be69d6106a48548e7626207dddd7042a418dbf372cefd05e0cdba61b6",
            "cc6cb27103417325ff94f52b7a5d2dde45a7515b25c255d8e396c90014281516",
            "e1441589a6f3c5a53f5f54d0975a18a7feb7cdf0b0dee276dfc3331ae376a053",
        ),
    ),
    Family(
        name="sd15-inpaint",
        title="Stable Diffusion 1.5 inpainting",
        architecture=_SD1,
        repo="stable-diffusion-v1-5/stable-diffusion-inpainting",
        revision="8a4288a76071f7280aedbdb3253bdb9e9d5d84bb",
        license="creativeml-openrail-m",
        marks={"in_channels": 9},
        files=("c6bbc15e3224e6973459ba78de4998b80b50112b0ae5b5c67113d56b4e366b19",),
    ),
    Family(
        name="instruct-pix2pix",
        title="InstructPix2Pix",
        architecture=_SD1,
        repo="timbrooks/instruct-pix2pix",
        revision="31519b5cb02a7fd89b906d88731cd4d6a7bbf88d",
        # Its own licence is MIT, and its weights are tuned from Stable Diffusion 1.5's.
        license="creativeml-openrail-m",
        marks={"in_channels": 8},
        files=("fbc31a67aab29ad38eef622a252d3fa4b0a81d4a4dc65da416cf45b13aa67688",),
    ),
)
