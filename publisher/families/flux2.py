"""FLUX.2 klein."""

from publisher.families.family import Architecture, Family, LatentSpace, Pipelines
from publisher.families.slots import TEXT_ENCODER

_REPO = "black-forest-labs/FLUX.2-klein-4B"
_KLEIN = Architecture(
    name="flux2-klein",
    title="FLUX.2 klein",
    pipelines=Pipelines(
        by_task={"text-to-image": "Flux2KleinPipeline"},
        controlled={},
        prompt_encoder=TEXT_ENCODER,
        hub_tag="flux2",
        matches_flow=True,
        text_layers=(9, 18, 27),
    ),
    latent_space=LatentSpace(title="FLUX.2", repo=_REPO, pixels_per_latent=8, scaling_factor=1),
    networks={"text_encoder": 4022.5, "transformer": 3875.5, "vae": 84.0},
    context_width=7680,
    prompt_length=0,
    long_prompt_length=512,
    marks={"_class_name": "Flux2Transformer2DModel"},
    clip_skip=1,
)
FAMILIES = (
    Family(
        name="flux2-klein-4b",
        title="FLUX.2 klein 4B",
        architecture=_KLEIN,
        repo=_REPO,
        revision="e7b7dc27f91deacad38e78976d1f2b499d76a294",
        license="apache-2.0",
        marks={},
        files=("ec3d4e733a771f61c052fb4856c48b336c55eaf2c65487c2a1faeb9bbda7a343",),
    ),
)
