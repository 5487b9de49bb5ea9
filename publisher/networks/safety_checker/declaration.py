"""The safety checker as a kind of network."""

from publisher.networks.clip_text import declaration as text_encoder
from publisher.networks.clip_text.fields import CLIP_EXTRAS
from publisher.networks.clip_text.tensor_names import nested
from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.safety_checker.fields import SafetyCheckerFields, VisionTowerFields

_TOWER = tuple(
    f"vision_model.{part}." for part in ("embeddings", "encoder", "pre_layrnorm", "post_layernorm")
)

KIND = NetworkKind(
    folder="safety_checker",
    library="stable_diffusion",
    classes=("StableDiffusionSafetyChecker",),
    fields=SafetyCheckerFields,
    public_fields=public_fields(
        None,
        f"{CLIP_EXTRAS} logit_scale_init_value projection_dim",
        text_config=text_encoder.KIND.public_fields,
        vision_config=public_fields(VisionTowerFields, CLIP_EXTRAS),
    ),
    rename=lambda tensors, config, class_name: nested(tensors, "vision_model.", _TOWER),
)
