"""The fields of a safety checker's config."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.clip_text.fields import ClipTowerFields
from publisher.networks.config_fields import (
    ConfigFields,
    Numeral,
    Width,
    WrongField,
)


class VisionTowerFields(ClipTowerFields):
    hidden_size: Width = 768
    num_attention_heads: Width = 12
    image_size: Annotated[int, Field(ge=1, le=1024)] = 224
    patch_size: Annotated[int, Field(ge=4, le=1024)] = 32
    num_channels: Literal[3] = 3


class SafetyCheckerFields(ConfigFields):
    projection_dim: Width = 512
    id2label: dict[Numeral, str] | None = None
    text_config: ClipTowerFields | None = None
    vision_config: VisionTowerFields | None = None
    vision_config_dict: VisionTowerFields | None = None

    @property
    def image_size(self) -> int:
        """The side of the pictures that it looks at. transformers prefers the second of these configs."""
        tower = self.vision_config if self.vision_config_dict is None else self.vision_config_dict
        return VisionTowerFields.model_construct(**dict(tower or {})).image_size

    def faults(self) -> Iterator[WrongField]:
        for name, tower in self:
            if isinstance(tower, ClipTowerFields):
                yield from ((f"{name}.{field}", problem) for field, problem in tower.faults())
