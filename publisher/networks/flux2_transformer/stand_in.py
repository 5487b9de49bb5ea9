"""The graph of FLUX.2's transformer in a pipeline."""

from publisher.networks.transformer_stand_in import Transformer

STAND_IN = Transformer
