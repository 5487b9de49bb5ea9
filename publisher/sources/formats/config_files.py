"""Reading and writing one JSON config, cleared of local paths."""

import json
import re
from typing import Any

from publisher.errors import SourceError
from publisher.networks.config_fields import require_valid
from publisher.networks.kinds import all_kinds, kind_of
from publisher.schedulers import Config
from publisher.sources.locations.places import Place

_LOCAL_KEY = re.compile(r"_commit_hash|is_local|local_files_only|(hf_|use_auth_)?token|.*_(path|file|dir)")
_LOCAL_VALUE = re.compile(r"(/|\\\\|~/|\.\.?[/\\]|[A-Za-z]:[/\\])[^/\\]+[/\\]")
# transformers saves how a model was last called, which would change what it returns here.
_CALL_OPTIONS = ("return_dict", "output_attentions", "torchscript")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+(\.dev[0-9]+)?")


def without_local_traces(value: Any) -> Any:
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if not _LOCAL_KEY.fullmatch(key))
        return {key: without_local_traces(item) for key, item in kept if not _is_path(item)}
    if isinstance(value, list):
        return [without_local_traces(item) for item in value if not _is_path(item)]
    return value


def _is_path(value: object) -> bool:
    return isinstance(value, str) and bool(_LOCAL_VALUE.match(value))


def encode(document: Config) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def read_config(file: Place) -> Config:
    """Without the fields that `_use_default_values` lists, which diffusers ignores too."""
    config: Config = without_local_traces(file.read_json())
    ignored = config.pop("_use_default_values", None)
    return {
        key: value for key, value in config.items() if not isinstance(ignored, list) or key not in ignored
    }


def read_network_config(file: Place, class_name: str, **ours: Any) -> Config:
    """The checked config of a network of this class. `ours` are fields that no file has."""
    kind = kind_of(class_name)
    config = {
        key: value for key, value in kind.own_config(read_config(file)).items() if key not in _CALL_OPTIONS
    }
    config |= ours
    stated = config.get("_class_name")
    if any(stated in other.classes for other in all_kinds() if other is not kind):
        raise SourceError(f"{file} has a wrong _class_name: it is {stated}, where {class_name} is expected.")
    if not _VERSION.fullmatch(str(config.get("_diffusers_version"))):
        config.pop("_diffusers_version", None)
    require_valid(kind.fields, config, str(file))
    return config


def read_text(file: Place) -> bytes:
    """The same bytes whether or not git or an editor on Windows has been at the file."""
    return file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
