"""Puts the statistics by which FLUX.2's pipeline normalizes latents into the VAE's config.

They are tensors in a checkpoint, and no graph uses them. optimum-intel looks for them under these names.
"""

import numpy as np

from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.networks.autoencoder_flux2.fields import Flux2VaeFields
from publisher.template import GraphSpec

STATISTICS = {"bn_running_mean_data": "bn.running_mean", "bn_running_var_data": "bn.running_var"}
EPSILON = "bn_eps"


def with_latent_statistics(spec: GraphSpec, vae: Network) -> GraphSpec:
    fields = Flux2VaeFields.model_construct(**vae.config)
    config = spec.config | {EPSILON: fields.batch_norm_eps}
    for field, name in STATISTICS.items():
        values = vae.tensors[name].read().astype(np.float32) if name in vae.tensors else np.empty(0)
        if values.shape != (4 * fields.latent_channels,) or not np.isfinite(values).all():
            raise SourceError(f"The VAE's {name} is missing or damaged, so the colours would be wrong.")
        config[field] = values.tolist()
    return spec.model_copy(update={"config": config})
