"""T5's encoder as a kind of network."""

from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.networks.t5_text.fields import T5Fields
from publisher.networks.t5_text.tensor_names import t5_tensors

KIND = NetworkKind(
    folder="t5_text",
    library="transformers",
    classes=("T5EncoderModel",),
    fields=T5Fields,
    public_fields=public_fields(T5Fields, "model_type decoder_start_token_id eos_token_id pad_token_id"),
    rename=lambda tensors, config, class_name: t5_tensors(tensors),
)
