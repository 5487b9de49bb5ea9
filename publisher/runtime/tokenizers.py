"""Loads an artifact's tokenizer."""

import json
from pathlib import Path
from typing import Any

import transformers

from publisher.errors import PublisherError

# The first stands in where a config names none of them.
_TOKENIZERS = ("CLIPTokenizer", "T5Tokenizer", "Qwen2Tokenizer")


def load_tokenizer(folder: Path, positions: int) -> Any:
    """The tokenizer, which pads to no more than its text encoder's `positions`."""
    try:
        file = folder / "tokenizer_config.json"
        config = json.loads(file.read_bytes()) if file.is_file() else {}
        named = str(config.get("tokenizer_class")).removesuffix("Fast")
        kind = getattr(transformers, named if named in _TOKENIZERS else _TOKENIZERS[0])
        tokenizer = kind.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise PublisherError(f"The model's {folder.name} cannot be loaded: {error}") from error
    tokenizer.model_max_length = int(min(tokenizer.model_max_length, positions))
    return tokenizer
