"""How a tiny autoencoder's halves are called. They have a VAE's inputs and outputs, with no distribution."""

from typing import Any

import torch

from publisher.graph.tracing.trace import Call
from publisher.networks.autoencoder_kl.calls import decode, decoder_inputs, encoder_inputs
from publisher.networks.skeleton import TorchNetwork


def _encode(module: Any, sample: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"latent_sample": module.encode(sample).latents}


NETWORK = TorchNetwork(
    calls={"encoder": Call(_encode, encoder_inputs), "decoder": Call(decode, decoder_inputs)}
)
