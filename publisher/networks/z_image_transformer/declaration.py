"""Z-Image's transformer as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.z_image_transformer.fields import ZImageFields

KIND = NetworkKind(
    folder="z_image_transformer",
    library="diffusers",
    classes=("ZImageTransformer2DModel",),
    fields=ZImageFields,
    public_fields=public_fields(ZImageFields),
)
