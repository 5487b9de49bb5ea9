"""A tokenizer as OpenVINO IR, which is the only form that OpenVINO GenAI reads."""

import tempfile
from pathlib import Path
from typing import Any

from publisher.errors import BuildError
from publisher.runtime.openvino_graphs import import_openvino


def tokenizer_ir(tokenizer: Any, name: str) -> dict[str, bytes]:
    """The two files for transformers' tokenizer. `name` is its folder's, for messages."""
    openvino = import_openvino()
    from openvino_tokenizers import convert_tokenizer

    try:
        model = convert_tokenizer(tokenizer)
    except Exception as error:  # It passes on those of several libraries.
        raise BuildError(f"OpenVINO cannot convert the {name}: {error}") from error
    # Its own names have numbers that count all that this process has made so far.
    model.input().set_names({"prompts"})
    for position, node in enumerate(model.get_ordered_ops()):
        node.set_friendly_name(f"{node.get_type_name()}_{position}")
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(model, Path(folder, "openvino_tokenizer.xml"), compress_to_fp16=False)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
