"""The graph of Stable Diffusion 3's transformer in a pipeline."""

from publisher.networks.transformer_stand_in import Transformer


class Sd3Transformer(Transformer):
    @property
    def most_tokens_a_side(self) -> int:
        return int(self.config.pos_embed_max_size)


STAND_IN = Sd3Transformer
