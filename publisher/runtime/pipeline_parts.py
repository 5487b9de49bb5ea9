"""Finds the networks of a diffusers pipeline by their roles."""

from typing import Any

from publisher.families.components import with_role
from publisher.families.known import pipelines_of
from publisher.families.slots import SLOTS, Role


def parts_with_role(pipeline: Any, role: Role) -> dict[str, Any]:
    """The pipeline's networks that have this role, by name."""
    parts = {name: getattr(pipeline, name, None) for name in with_role(SLOTS, role)}
    return {name: part for name, part in parts.items() if part is not None}


def matches_flow(pipeline: Any) -> bool:
    """Whether it is a pipeline of one of the transformer families."""
    pipelines = pipelines_of(type(pipeline).__name__)
    return bool(pipelines and pipelines.matches_flow)


def denoiser_of(pipeline: Any) -> Any:
    (denoiser,) = parts_with_role(pipeline, "denoiser").values()
    return denoiser
