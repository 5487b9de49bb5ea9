"""Qwen3's tensors under the names that transformers saves for the language model."""

from publisher.checkpoint import Tensors


def qwen3_tensors(stored: Tensors) -> Tensors:
    """Without the head that predicts words."""
    return {
        f"model.{name.removeprefix('model.')}": tensor
        for name, tensor in stored.items()
        if not name.startswith("lm_head.")
    }
