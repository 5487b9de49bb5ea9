"""A tokenizer as OpenVINO IR, which is the only form that OpenVINO GenAI reads."""

import tempfile
from pathlib import Path
from typing import Any

from publisher.builder.openvino_ir import name_by_position
from publisher.errors import BuildError
from publisher.runtime.openvino_graphs import import_openvino


def tokenizer_ir(tokenizer: Any, name: str) -> dict[str, bytes]:
    """The two files for transformers' tokenizer. `name` is its folder's, for messages."""
    openvino = import_openvino()
    from openvino_tokenizers import convert_tokenizer

    try:
        # GenAI copies all the tokens into a text encoder's input, however many there are.
        model = convert_tokenizer(tokenizer, truncation=True)
    except Exception as error:  # It passes on those of several libraries.
        raise BuildError(f"OpenVINO cannot convert the {name}: {error}") from error
    name_by_position(model)
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(model, Path(folder, "openvino_tokenizer.xml"), compress_to_fp16=False)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
