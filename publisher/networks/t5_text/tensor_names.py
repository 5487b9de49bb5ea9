"""T5's tensors under the names that transformers saves for an encoder."""

from publisher.checkpoint import Tensors


def t5_tensors(stored: Tensors) -> Tensors:
    """Without the decoder, and with one name for the embeddings, which files may hold under two."""
    tensors = {
        name: tensor for name, tensor in stored.items() if not name.startswith(("decoder.", "lm_head."))
    }
    if tied := tensors.pop("encoder.embed_tokens.weight", None):
        tensors.setdefault("shared.weight", tied)
    return tensors
