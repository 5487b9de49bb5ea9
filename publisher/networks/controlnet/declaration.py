"""The ControlNet as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.controlnet.fields import ControlNetFields
from publisher.networks.kind import NetworkKind

KIND = NetworkKind(
    folder="controlnet",
    library="diffusers",
    classes=("ControlNetModel",),
    fields=ControlNetFields,
    public_fields=public_fields(ControlNetFields, "addition_embed_type_num_heads"),
)
