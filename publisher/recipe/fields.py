"""The kinds of value that recipes and the catalogue hold, each with its check and its JSON Schema."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    GetPydanticSchema,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationInfo,
)

from publisher.families.components import NETWORK_OF
from publisher.families.known import FAMILIES
from publisher.families.slots import CONTROLNETS
from publisher.precisions import PRECISIONS
from publisher.recipe import names, spec, vocabulary
from publisher.schedulers import CLASSES, SCHEDULERS, SIGMA_FLAGS, SIGMAS, SPACINGS
from publisher.targets.providers import TARGETS

# A network's name stands for all its graphs.
_COMPONENTS = tuple(dict.fromkeys([*NETWORK_OF, *NETWORK_OF.values(), CONTROLNETS.name]))
LICENSE_SUFFIXES = (".md", ".pdf", ".rst", ".txt")
_LARGEST_LICENSE = 10**7
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

Item = TypeVar("Item")
# A lone value stands for a list of one.
Several = Annotated[
    list[Item],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    GetPydanticSchema(
        get_pydantic_json_schema=lambda core, handler: {"anyOf": [(many := handler(core)), many["items"]]}
    ),
]


def _read_by(function: Callable[[Any], Any], schema: dict[str, Any]) -> tuple[Any, ...]:
    return PlainValidator(function), GetPydanticSchema(get_pydantic_json_schema=lambda *_: dict(schema))


def one_of(choices: Iterable[str], spellings: Mapping[str, str] | None = None) -> tuple[Any, ...]:
    valid = list(choices)
    return _read_by(lambda given: vocabulary.choose(given, valid, spellings), {"enum": valid})


def _named(problem_of: Callable[[str], str | None]) -> AfterValidator:
    def check(name: str) -> str:
        if problem := problem_of(name):
            raise ValueError(f"not a usable name: {problem}.")
        return name

    return AfterValidator(check)


def _repo(given: str) -> str:
    repo = re.sub(r"^(hf://|(https://)?(huggingface\.co|hf\.co)/)", "", given).removesuffix("/")
    parts = repo.split("/")
    if len(parts) != 2 or not all(re.fullmatch(r"\w[\w.-]{0,95}", part, re.ASCII) for part in parts):
        raise ValueError(
            "must be a Hub id such as stabilityai/sdxl-vae. "
            "A file in it goes in `file`, a local one in `path`, and a link in `url`."
        )
    return repo


def _revision(given: str) -> str:
    if not re.fullmatch(r"[\w.+/-]{1,200}", given) or ".." in given:
        raise ValueError("must be a commit id, a branch or a tag.")
    return given.lower() if re.fullmatch(r"[0-9A-Fa-f]{40}|[0-9A-Fa-f]{64}", given) else given


def _file_in_repo(given: str) -> str:
    path = PurePosixPath(given.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in given or not path.parts or not given.isprintable():
        raise ValueError("must be a path inside the repository, such as v1-5-pruned.safetensors.")
    return str(path)


def _url(given: str) -> str:
    """No message repeats the URL, which may hold credentials."""
    try:
        parts = urlsplit(given)
        secure = parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in _LOOPBACK)
        usable = secure and bool(parts.hostname) and parts.port != 0 and given.isprintable()
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("must be a link that starts with https://.")
    return given


def _sha256(given: str) -> str:
    digest = given.lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("must be 64 hexadecimal digits, as `sha256sum FILE` prints them.")
    return digest


def _license_name(given: str) -> str:
    name = "-".join(given.lower().split())
    if not re.fullmatch(r"[a-z0-9.-]{1,96}", name):
        raise ValueError("must be up to 96 letters, digits, dots and dashes, as the Hub demands.")
    return name


def _license_file(path: Path) -> Path:
    if not 0 < path.stat().st_size <= _LARGEST_LICENSE:
        raise ValueError(f"must hold the licence's text, in up to {_LARGEST_LICENSE // 10**6} MB.")
    if path.suffix.lower() in (".doc", ".docx", ".odt", ".rtf"):
        raise ValueError("must be plain text, Markdown or a PDF. Save it as one of those.")
    return path


def _public_url(given: str) -> str:
    parts = urlsplit(given)
    if "@" in parts.netloc or parts.query or parts.fragment or re.search(r"[\s`]", given):
        raise ValueError("is printed on every card, so it must be a plain address with no password or query.")
    return given


def _token(given: str) -> str:
    if problem := names.token_problem(given):
        raise ValueError(f"not a usable token: {problem}.")
    return given


def _control_name(given: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", given):
        raise ValueError("not a usable name: use up to 40 small letters, digits, '_' and '-', such as canny.")
    return given


def _named_path(path: Path) -> Path:
    """The absolute path.

    A link to a file stays a link, since its name and its neighbours describe the file.
    """
    return path.parent.resolve() / path.name if os.path.isfile(path) else path.resolve()  # noqa: PTH113


def _written_path(given: str, folder: Path) -> Path:
    if "://" in given:
        raise ValueError("must be a local path, not a link.")
    if not given.isprintable() and re.search(r"[\x00-\x1f]", given):
        raise ValueError(
            "holds a control character. Put a Windows path in single quotes, or write it with '/'."
        )
    # Unlike Path.expanduser, this leaves the name of an unknown user as it is.
    return folder / os.path.expanduser(given.replace("\\", "/"))  # noqa: PTH111


def local_path(given: str, folder: Path) -> Path:
    """A path as written in a file of `folder`, on this system or on Windows."""
    return _written_path(given, folder).resolve()


def _existing(kind: str, exists: Callable[[Path], bool]) -> AfterValidator:
    def check(given: str, info: ValidationInfo) -> Path:
        assert isinstance(info.context, Path)
        path = _named_path(_written_path(given, info.context))
        if not exists(path):
            raise ValueError(f"there is no {kind} at {path}. Relative paths start at this file's folder.")
        return path

    return AfterValidator(check)


def _byte_count(given: object) -> int:
    if isinstance(given, str) and re.fullmatch(r"[0-9]{1,15}(\.[0-9]{1,2})? ?([kmgt]i?b|b)?", given, re.I):
        count = int(TypeAdapter(ByteSize).validate_python(given))
        if count > 0:
            return count
    raise ValueError("must be a size such as 2GB, 1.5GB or 500MiB.")


def _module_pattern(given: str) -> str:
    component, dot, rest = given.partition(".")
    if not re.fullmatch(r"[\w.*?\[\]!-]+", given) or (dot and not rest):
        raise ValueError("must be a module's name or a pattern, such as unet.conv_out or unet.up_blocks.3.*.")
    if component not in _COMPONENTS:
        raise ValueError(f"must start with a component. {names.choices_hint(component, _COMPONENTS)}")
    return given


# YAML editors see a bare 1.5 as a number, while the reader keeps its text.
_TEXT_OR_NUMBER = GetPydanticSchema(get_pydantic_json_schema=lambda *_: {"type": ["string", "number"]})

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
Name = Annotated[Word, _named(names.name_problem), _TEXT_OR_NUMBER]
Tag = Annotated[Word, _named(names.tag_problem), _TEXT_OR_NUMBER]
Repo = Annotated[Word, AfterValidator(_repo)]
Revision = Annotated[Word, AfterValidator(_revision), _TEXT_OR_NUMBER]
FileInRepo = Annotated[Word, AfterValidator(_file_in_repo)]
Url = Annotated[Word, AfterValidator(_url)]
Sha256 = Annotated[Word, AfterValidator(_sha256)]
ExistingPath = Annotated[Word, _existing("file or folder", os.path.exists)]
ExistingFile = Annotated[Word, _existing("file", os.path.isfile)]
LicenseFile = Annotated[ExistingFile, AfterValidator(_license_file)]
PublicUrl = Annotated[Url, AfterValidator(_public_url)]
ExistingFolder = Annotated[Word, _existing("folder", os.path.isdir)]
ModulePattern = Annotated[Word, AfterValidator(_module_pattern)]
ByteCount = Annotated[int, *_read_by(_byte_count, {"type": ["string", "integer"]})]
PictureSize = Annotated[
    tuple[int, int],
    *_read_by(vocabulary.parse_size, {"type": ["string", "integer"], "pattern": vocabulary.SIZE_PATTERN}),
]
TargetName = Annotated[str, *_read_by(vocabulary.target_name, {"enum": list(TARGETS)})]
_SCHEDULER_NAMES = [
    *SCHEDULERS,
    *(
        f"{name}-{sigmas}"
        for name, each in SCHEDULERS.items()
        if CLASSES[each.class_name].sigmas
        for sigmas in SIGMA_FLAGS
    ),
    *CLASSES,
]
SchedulerChoice = Annotated[str, *_read_by(vocabulary.scheduler_name, {"enum": _SCHEDULER_NAMES})]
SpacingChoice = Annotated[str, *_read_by(vocabulary.spacing_name, {"enum": list(SPACINGS)})]
SigmasChoice = Annotated[str, *_read_by(vocabulary.sigmas_name, {"enum": list(SIGMAS)})]
License = Annotated[str, *one_of(vocabulary.LICENSES)]
LicenseName = Annotated[Word, AfterValidator(_license_name)]
FamilyName = Annotated[str, *one_of(FAMILIES, {"sdxl": "sdxl-base", "sd15-inpainting": "sd15-inpaint"})]
PrecisionChoice = Annotated[str, *one_of(PRECISIONS, vocabulary.PRECISION_SPELLINGS)]
ComponentChoice = Annotated[str, *one_of(_COMPONENTS)]
FormatChoice = Annotated[str, *one_of(("onnx", "openvino"), {"ir": "openvino", "openvino-ir": "openvino"})]
PredictionChoice = Annotated[str, *one_of(spec.PREDICTION_TYPES, vocabulary.PREDICTION_SPELLINGS)]
ControlName = Annotated[Word, AfterValidator(_control_name), _TEXT_OR_NUMBER]
Token = Annotated[Word, AfterValidator(_token), _TEXT_OR_NUMBER]


def graphs_of(component: str) -> tuple[str, ...]:
    """The components that a word of a recipe stands for."""
    return tuple(name for name, network in NETWORK_OF.items() if network == component) or (component,)
