"""The VAE as a kind of network."""

from publisher.networks.autoencoder_kl.fields import VaeFields
from publisher.networks.autoencoder_kl.residual_divisor import with_residual_divisor
from publisher.networks.autoencoder_kl.tensor_names import vae_tensors
from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind

KIND = NetworkKind(
    folder="autoencoder_kl",
    library="diffusers",
    classes=("AutoencoderKL",),
    fields=VaeFields,
    public_fields=public_fields(VaeFields),
    rename=lambda tensors, config, class_name: vae_tensors(tensors, config),
    tune=with_residual_divisor,
)
