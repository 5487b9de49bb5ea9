"""The graph of FLUX.1's transformer in a pipeline."""

from publisher.networks.transformer_stand_in import Transformer


class FluxTransformer(Transformer):
    unbatched = ("img_ids", "txt_ids")


STAND_IN = FluxTransformer
