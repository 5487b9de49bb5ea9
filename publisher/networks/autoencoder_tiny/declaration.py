"""The tiny autoencoder as a kind of network."""

from publisher.checkpoint import Tensors
from publisher.networks.autoencoder_tiny.fields import TinyAutoencoderFields
from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.schedulers import Config


def _config_of(tensors: Tensors) -> Config | None:
    """The published ones differ from diffusers' defaults only in the channels of their latents."""
    first = tensors.get("decoder.layers.0.weight")
    return {"latent_channels": first.shape[1]} if first and len(first.shape) == 4 else None


KIND = NetworkKind(
    folder="autoencoder_tiny",
    library="diffusers",
    classes=("AutoencoderTiny",),
    fields=TinyAutoencoderFields,
    # Pipelines count the levels in `block_out_channels`, which the class adds to its config.
    public_fields=public_fields(
        TinyAutoencoderFields, "block_out_channels latent_magnitude latent_shift shift_factor"
    ),
    config_of=_config_of,
)
