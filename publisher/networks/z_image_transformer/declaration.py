"""Z-Image's transformer as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.z_image_transformer.fields import ZImageFields
from publisher.networks.z_image_transformer.tensor_names import config_of, z_image_tensors

KIND = NetworkKind(
    folder="z_image_transformer",
    library="diffusers",
    classes=("ZImageTransformer2DModel",),
    fields=ZImageFields,
    public_fields=public_fields(ZImageFields),
    rename=lambda tensors, config, class_name: z_image_tensors(tensors, config),
    config_of=config_of,
)
