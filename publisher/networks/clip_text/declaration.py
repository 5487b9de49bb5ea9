"""CLIP's text encoder as a kind of network."""

from publisher.networks.clip_text.fields import CLIP_EXTRAS, TextEncoderFields
from publisher.networks.clip_text.tensor_names import clip_tensors, for_clip_class
from publisher.networks.config_fields import public_fields
from publisher.networks.kind import NetworkKind
from publisher.schedulers import Config


def _text_config(config: Config) -> Config:
    """transformers also takes the config of a whole CLIP, which holds the text encoder's."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


KIND = NetworkKind(
    folder="clip_text",
    library="transformers",
    classes=("CLIPTextModel", "CLIPTextModelWithProjection"),
    fields=TextEncoderFields,
    public_fields=public_fields(TextEncoderFields, CLIP_EXTRAS),
    rename=lambda tensors, config, class_name: for_clip_class(clip_tensors(tensors), class_name),
    own_config=_text_config,
)
