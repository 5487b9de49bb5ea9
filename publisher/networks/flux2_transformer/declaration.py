"""FLUX.2's transformer as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.flux2_transformer.fields import Flux2Fields
from publisher.networks.flux2_transformer.tensor_names import config_of, flux2_tensors
from publisher.networks.kind import NetworkKind

KIND = NetworkKind(
    folder="flux2_transformer",
    library="diffusers",
    classes=("Flux2Transformer2DModel",),
    fields=Flux2Fields,
    public_fields=public_fields(Flux2Fields),
    rename=lambda tensors, config, class_name: flux2_tensors(tensors, config),
    config_of=config_of,
)
