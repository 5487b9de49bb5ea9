"""What the configs of the denoising transformers, T5 and Qwen3 have in common."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from publisher.networks.config_fields import ConfigFields, Levels, WrongField

Layers = Annotated[int, Field(ge=1, le=128)]
Heads = Annotated[int, Field(ge=1, le=256)]
HeadSize = Annotated[int, Field(ge=2, le=1024)]
# For each axis of a token's position, how many of a head's numbers are rotated by it.
RotaryAxes = Levels[Annotated[HeadSize, Field(multiple_of=2)]]


class LargeTransformerFields(ConfigFields):
    """Of a network that was trained in bf16. Its few huge activations would ruin a calibrated int8."""

    precisions: ClassVar[tuple[str, ...]] = ("fp32", "fp16", "bf16")


class TransformerFields(LargeTransformerFields):
    """Of a denoiser. Each also has `latent_channels`, and `context_width`, the width of its text states."""

    # The latents along each side of one token.
    latents_per_token: ClassVar[int] = 2

    @property
    def pooled_width(self) -> int | None:
        """The width of the prompt's pooled embedding, if it takes one."""
        return None

    @property
    def takes_guidance(self) -> bool:
        """Whether guidance is one of its inputs."""
        return False


def rotary_faults(name: str, axes: list[int], count: int, head_size: int) -> Iterator[WrongField]:
    if len(axes) != count or sum(axes) != head_size:
        yield name, f"it must have {count} entries that come to the size of a head, {head_size}"
