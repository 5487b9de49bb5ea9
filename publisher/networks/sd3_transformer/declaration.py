"""Stable Diffusion 3's transformer as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.sd3_transformer.fields import Sd3Fields
from publisher.networks.sd3_transformer.tensor_names import config_of, sd3_tensors

KIND = NetworkKind(
    folder="sd3_transformer",
    library="diffusers",
    classes=("SD3Transformer2DModel",),
    fields=Sd3Fields,
    public_fields=public_fields(Sd3Fields),
    rename=lambda tensors, config, class_name: sd3_tensors(tensors, config),
    config_of=config_of,
)
