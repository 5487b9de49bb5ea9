"""How a config is checked: the fields that a build depends on, with their types and limits.

diffusers and transformers take almost any value and fail later, somewhere else, or run out of memory. Every
limit here is far above what a real model has. Fields that are not listed are left to those libraries.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from publisher.errors import SourceError

MAX_LEVELS = 8

Level = TypeVar("Level")
Levels = Annotated[list[Level], Field(min_length=1, max_length=MAX_LEVELS)]
Width = Annotated[int, Field(ge=1, le=2**16)]
Depth = Annotated[int, Field(ge=0, le=64)]
Small = Annotated[int, Field(ge=0, le=16)]
Side = Annotated[int, Field(ge=1, le=8192)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Numeral = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Activation = Literal["silu", "swish", "mish", "gelu", "relu"]
# Some converters write null for false. Where the default is true, null could mean either.
Flag = bool | None

# A field's name, and what is wrong with it.
WrongField = tuple[str, str]


class ConfigFields(BaseModel, strict=True, defer_build=True):
    """A network's fields have the defaults of its library, which stand for those that a config lacks."""

    # Those that such a network can be built in.
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "fp16", "int8")

    def faults(self) -> Iterator[WrongField]:
        """What is wrong between fields that are each valid."""
        yield from ()


def require_valid(kind: type[ConfigFields], config: dict[str, Any], label: str) -> None:
    """Raise one line that names the file and the first wrong field."""
    try:
        fault = next(kind.model_validate(config).faults(), None)
    except ValidationError as error:
        problem = error.errors()[0]
        names = [str(part) for part in problem["loc"][: 2 if "_config" in str(problem["loc"][0]) else 1]]
        wanted = problem["msg"].replace("Input should", "it must").replace("List should", "it must")
        fault = ".".join(names), f"{wanted}, not {problem['input']!r:.60}"
    if fault:
        raise SourceError(f"{label} has a wrong {fault[0]}: {fault[1]}.")


def each_level(value: Any, levels: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * levels


class BlockFields(ConfigFields):
    """Of a network of residual blocks, with one width at each level."""

    act_fn: Activation = "silu"
    norm_num_groups: Width = 32
    block_out_channels: Levels[Width] = Field([320, 640, 1280, 1280])

    def level_faults(self, *names: str) -> Iterator[WrongField]:
        widths = self.block_out_channels
        for name in names:
            value = getattr(self, name, None)
            if isinstance(value, list) and len(value) != len(widths):
                yield name, f"it has {len(value)} entries, and block_out_channels has {len(widths)}"
        if any(width % self.norm_num_groups for width in widths):
            yield "norm_num_groups", f"{self.norm_num_groups} does not divide block_out_channels, {widths}"


# The name of each field that is published, and the fields of the objects inside it. `*` stands for any name.
PublicFields = Mapping[str, "PublicFields"]


def public_fields(checked: type[BaseModel] | None, others: str = "", **nested: PublicFields) -> PublicFields:
    """The fields that a build checks, and `others`. CLIP's labels are text that nothing here reads."""
    names = {*(checked.model_fields if checked else ()), *others.split()} - {"id2label"}
    return {name: {} for name in names} | nested
