"""The config fields that are published: those that the model's classes take.

The libraries carry any other field along unread, and people and tools leave notes, paths and links in them.
"""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from publisher.checkpoint import SCHEDULER_FILE
from publisher.families.components import NETWORK_OF, TOKENIZER_OF
from publisher.sources.formats import config_fields as checked
from publisher.sources.formats.blueprint import FEATURE_EXTRACTOR_FILE
from publisher.sources.formats.config_files import encode
from publisher.sources.locations.model_files import CARRIED

# A field's name, and the fields of the objects inside it. `*` stands for any name.
Fields = Mapping[str, "Fields"]


def _fields(kind: type[BaseModel] | None, others: str, **nested: Fields) -> Fields:
    """The fields that a build checks, and `others`. CLIP's labels are text that nothing here reads."""
    names = {*(kind.model_fields if kind else ()), *others.split()} - {"id2label"}
    return {name: {} for name in names} | nested


_CLIP = "model_type initializer_factor initializer_range"
_TEXT_ENCODER = _fields(checked.TextEncoderFields, _CLIP)
NETWORKS: dict[str, Fields] = {
    "unet": _fields(checked.UnetFields, "addition_embed_type_num_heads"),
    "vae": _fields(checked.VaeFields, ""),
    "text_encoder": _TEXT_ENCODER,
    "text_encoder_2": _TEXT_ENCODER,
    "safety_checker": _fields(
        None,
        f"{_CLIP} logit_scale_init_value projection_dim",
        text_config=_TEXT_ENCODER,
        vision_config=_fields(checked.VisionTowerFields, _CLIP),
    ),
}
INDEX = _fields(
    checked.IndexFields, " ".join(["_class_name add_watermarker image_encoder", *NETWORK_OF, *CARRIED])
)
# Of every scheduler, because a change of scheduler takes them over.
SCHEDULER = _fields(
    checked.SchedulerFields,
    "_class_name _diffusers_version algorithm_type corrector_order disable_corrector "
    "dynamic_thresholding_ratio euler_at_final flow_shift lambda_min_clipped lower_order_final predict_x0 "
    "predictor_order sample_max_value shift_terminal solver_p solver_type tau_func time_shift_type "
    "use_dynamic_shifting use_flow_sigmas use_lu_lambdas variance_type",
)
_TOKEN = _fields(checked.TokenFields, "__type lstrip normalized rstrip single_word special")
_SPECIAL_TOKENS: Fields = {
    **{f"{name}_token": _TOKEN for name in ("bos", "cls", "eos", "mask", "pad", "sep", "unk")},
    "additional_special_tokens": _TOKEN,
}
_TOKENIZER = _fields(
    checked.TokenizerFields,
    "add_prefix_space clean_up_tokenization_spaces do_lower_case errors split_special_tokens tokenizer_class",
    added_tokens_decoder={"*": _TOKEN},
    **_SPECIAL_TOKENS,
)
_SIDES = _fields(None, "height width shortest_edge longest_edge")
_FILES: dict[str, Fields] = {
    SCHEDULER_FILE: SCHEDULER,
    FEATURE_EXTRACTOR_FILE: _fields(
        checked.FeatureExtractorFields,
        "default_to_square do_center_crop do_convert_rgb do_normalize do_pad do_rescale do_resize "
        "image_processor_type",
        **dict.fromkeys(("size", "crop_size", "pad_size"), _SIDES),
    ),
    **{f"{folder}/tokenizer_config.json": _TOKENIZER for folder in TOKENIZER_OF.values()},
    **{f"{folder}/special_tokens_map.json": _SPECIAL_TOKENS for folder in TOKENIZER_OF.values()},
}


def only(fields: Fields, value: Any) -> Any:
    """The value without the fields that are not listed, at any depth."""
    if isinstance(value, list):
        return [only(fields, item) for item in value]
    if not isinstance(value, dict):
        return value
    inner = {name: fields.get(name, fields.get("*")) for name in value}
    return {name: only(listed, value[name]) for name, listed in inner.items() if listed is not None}


def public_file(path: str, data: bytes) -> bytes:
    """One of a checkpoint's small files, as it is published."""
    return encode(only(_FILES[path], json.loads(data))) if path in _FILES else data
