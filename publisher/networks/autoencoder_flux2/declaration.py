"""FLUX.2's VAE as a kind of network."""

from publisher.networks.autoencoder_flux2.fields import Flux2VaeFields
from publisher.networks.autoencoder_flux2.latent_statistics import EPSILON, STATISTICS, with_latent_statistics
from publisher.networks.autoencoder_kl.residual_divisor import with_residual_divisor
from publisher.networks.autoencoder_kl.tensor_names import vae_tensors
from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind

KIND = NetworkKind(
    folder="autoencoder_flux2",
    library="diffusers",
    classes=("AutoencoderKLFlux2",),
    fields=Flux2VaeFields,
    public_fields=public_fields(Flux2VaeFields, " ".join(["batch_norm_momentum", EPSILON, *STATISTICS])),
    rename=lambda tensors, config, class_name: vae_tensors(tensors, config),
    tune=lambda spec, vae: with_latent_statistics(with_residual_divisor(spec, vae), vae),
)
