"""FLUX.1's transformer as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.flux_transformer.fields import FluxFields
from publisher.networks.flux_transformer.tensor_names import config_of, flux_tensors
from publisher.networks.kind import NetworkKind

KIND = NetworkKind(
    folder="flux_transformer",
    library="diffusers",
    classes=("FluxTransformer2DModel",),
    fields=FluxFields,
    public_fields=public_fields(FluxFields),
    rename=lambda tensors, config, class_name: flux_tensors(tensors, config),
    config_of=config_of,
)
