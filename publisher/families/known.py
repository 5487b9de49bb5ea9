"""All the families, and the ways to find one."""

from collections.abc import Mapping

from publisher.families import flux1, flux2, sd1, sd2, sd3, sdxl, z_image
from publisher.families.family import Family, Pipelines

FAMILIES: dict[str, Family] = {
    family.name: family for each in (sd1, sd2, sdxl, sd3, flux1, flux2, z_image) for family in each.FAMILIES
}
ARCHITECTURES = {family.architecture.name: family.architecture for family in FAMILIES.values()}
PIPELINES: list[Pipelines] = list(
    {each.pipelines.hub_tag: each.pipelines for each in ARCHITECTURES.values()}.values()
)
FAMILY_BY_SHA256 = {sha256: family.name for family in FAMILIES.values() for sha256 in family.files}


def pipelines_of(class_name: str | None) -> Pipelines | None:
    """The pipelines among which diffusers' class is, if it is a known one."""
    return next((pipelines for pipelines in PIPELINES if class_name in pipelines.tasks), None)


def _has_marks(facts: Mapping[str, object], marks: Mapping[str, object]) -> bool:
    """A mark that is true or false asks only whether the fact is set."""
    return all(
        (bool(facts.get(name)) if isinstance(mark, bool) else facts.get(name)) == mark
        for name, mark in marks.items()
    )


def recognise(facts: Mapping[str, object]) -> Family:
    """The family with the most marks, of those whose marks the facts all have.

    `facts` are the fields of the denoiser's config and the scheduler's, and whether each slot is filled.
    """
    fitting = [
        family
        for family in FAMILIES.values()
        if family.marks is not None and _has_marks(facts, {**family.architecture.marks, **family.marks})
    ]
    return max(fitting, key=lambda family: (len(family.architecture.marks), len(family.marks or ())))
