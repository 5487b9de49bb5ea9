"""Qwen3, used as a text encoder, as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.qwen3_text.fields import Qwen3Fields, RopeFields
from publisher.networks.qwen3_text.tensor_names import qwen3_tensors

KIND = NetworkKind(
    folder="qwen3_text",
    library="transformers",
    classes=("Qwen3ForCausalLM", "Qwen3Model"),
    fields=Qwen3Fields,
    public_fields=public_fields(
        Qwen3Fields,
        "model_type bos_token_id eos_token_id",
        rope_parameters=public_fields(RopeFields),
    ),
    rename=lambda tensors, config, class_name: qwen3_tensors(tensors),
)
