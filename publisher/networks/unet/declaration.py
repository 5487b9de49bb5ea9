"""The UNet as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.unet.fields import UnetFields

KIND = NetworkKind(
    folder="unet",
    library="diffusers",
    classes=("UNet2DConditionModel",),
    fields=UnetFields,
    public_fields=public_fields(UnetFields, "addition_embed_type_num_heads"),
)
