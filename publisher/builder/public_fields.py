"""The config fields that are published: those that the model's classes take.

The libraries carry any other field along unread, and people and tools leave notes, paths and links in them.
"""

import json
from typing import Any

from publisher.checkpoint import SCHEDULER_FILE
from publisher.families.components import NETWORK_OF, TOKENIZER_OF
from publisher.networks.config_fields import PublicFields, public_fields
from publisher.sources.formats import pipeline_fields as checked
from publisher.sources.formats.blueprint import FEATURE_EXTRACTOR_FILE
from publisher.sources.formats.config_files import encode
from publisher.sources.locations.model_files import CARRIED

INDEX = public_fields(
    checked.IndexFields, " ".join(["_class_name add_watermarker image_encoder", *NETWORK_OF, *CARRIED])
)
# Of every scheduler, because a change of scheduler takes them over.
SCHEDULER = public_fields(
    checked.SchedulerFields,
    "_class_name _diffusers_version algorithm_type corrector_order disable_corrector "
    "dynamic_thresholding_ratio euler_at_final flow_shift lambda_min_clipped lower_order_final predict_x0 "
    "predictor_order sample_max_value solver_p solver_type tau_func "
    "use_flow_sigmas use_lu_lambdas variance_type",
)
_TOKEN = public_fields(checked.TokenFields, "__type lstrip normalized rstrip single_word special")
_SPECIAL_TOKENS: PublicFields = {
    **{f"{name}_token": _TOKEN for name in ("bos", "cls", "eos", "mask", "pad", "sep", "unk")},
    "additional_special_tokens": _TOKEN,
}
_TOKENIZER = public_fields(
    checked.TokenizerFields,
    "add_bos_token add_prefix_space chat_template clean_up_tokenization_spaces do_lower_case errors legacy "
    "split_special_tokens tokenizer_class",
    added_tokens_decoder={"*": _TOKEN},
    **_SPECIAL_TOKENS,
)
_SIDES = public_fields(None, "height width shortest_edge longest_edge")
_FILES: dict[str, PublicFields] = {
    SCHEDULER_FILE: SCHEDULER,
    FEATURE_EXTRACTOR_FILE: public_fields(
        checked.FeatureExtractorFields,
        "default_to_square do_center_crop do_convert_rgb do_normalize do_pad do_rescale do_resize "
        "image_processor_type",
        **dict.fromkeys(("size", "crop_size", "pad_size"), _SIDES),
    ),
    **{f"{folder}/tokenizer_config.json": _TOKENIZER for folder in TOKENIZER_OF.values()},
    **{f"{folder}/special_tokens_map.json": _SPECIAL_TOKENS for folder in TOKENIZER_OF.values()},
}


def only(fields: PublicFields, value: Any) -> Any:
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
