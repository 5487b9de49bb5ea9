"""Which variants can run on this machine, and which is best here or for a named target."""

import math
import os
import re
from collections.abc import Mapping
from importlib.util import find_spec

from publisher.artifact.manifest import GRAPH_FILES, Manifest, VariantRecord
from publisher.artifact.ranking import rank
from publisher.artifact.summary import Summary, weights_of
from publisher.errors import PublisherError
from publisher.families.components import role_of
from publisher.precisions import PRECISIONS, WEIGHT_FORMATS, narrowest
from publisher.recipe.spec import Variant
from publisher.runtime.sessions import import_onnxruntime, obstacle
from publisher.targets.providers import TARGETS
from publisher.units import format_list


def version_obstacle(summary: Manifest | Summary, *, uses_own_target: bool = True) -> str | None:
    """Say what only a newer publisher can run in the variant, or give None if this one knows all of it."""
    variant = summary.variant
    unknown = [f"the format {variant.format!r}"] if variant.format not in GRAPH_FILES else []
    unknown += [f"the target {variant.target!r}"] if uses_own_target and variant.target not in TARGETS else []
    unknown += [f"the component {name!r}" for name in summary.components if role_of(name) is None]
    return (
        f"It needs a newer publisher for {format_list(unknown, 4)}: upgrade publisher." if unknown else None
    )


def obstacle_to(summary: Manifest | Summary) -> str | None:
    """Say why the variant cannot run here, with what to install, or give None if it can."""
    if why := version_obstacle(summary):
        return why
    if summary.variant.format == "openvino":
        return None if find_spec("openvino") else "It is OpenVINO IR: pip install openvino"
    target = TARGETS[summary.variant.target]
    if why := obstacle(target):
        return why
    # An older publisher may have claimed less than the target is known to need.
    claims = (summary.minimum_onnxruntime or "", target.minimum_onnxruntime(summary.variant.opset, ()))
    installed, needed = import_onnxruntime().__version__, max(claims, key=_version)
    upgrade = f"pip install --upgrade {'onnxruntime' if target.is_plugin else target.package}"
    if _version(installed) < _version(needed):
        return f"It needs onnxruntime {needed}, and this is {installed}: {upgrade}"
    if installed in target.fails_fixed_shapes_in and (summary.variant.size or summary.variant.batch):
        return f"It has fixed shapes, which this provider cannot load in onnxruntime {installed}: {upgrade}"
    return None


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]{1,9}", text)[:3]]


def _obstacle_to_ranking(variant: VariantRecord) -> str | None:
    """Say why the variant cannot be compared with others, though it may run, or give None if it can."""
    precisions = {variant.precision, *variant.precisions.values()} - set(PRECISIONS)
    settings = variant.further_settings.keys() - Variant.model_fields.keys()
    unknown = [f"the precision {name!r}" for name in sorted(precisions)]
    unknown += [f"the weights {name!r}" for name in sorted({*weights_of(variant)} - WEIGHT_FORMATS.keys())]
    unknown += [f"the setting {name!r}" for name in sorted(settings)]
    if not unknown:
        return None
    return f"This version cannot judge {format_list(unknown, 4)}: upgrade publisher, or pull it by its tag."


def best(summaries: Mapping[str, Summary], subject: object) -> tuple[str, str]:
    """Choose the variant for this machine. Gives its tag, and why it was chosen."""
    obstacles = {tag: why for tag, summary in summaries.items() if (why := obstacle_to(summary))}
    unranked = {
        tag: why
        for tag, summary in summaries.items()
        if tag not in obstacles and (why := _obstacle_to_ranking(summary.variant))
    }
    memory = _physical_memory()
    runnable = sorted(
        summaries.keys() - obstacles.keys() - unranked.keys(),
        key=lambda tag: (_is_too_large(summaries[tag], memory), rank(summaries[tag]), tag),
    )
    if not runnable:
        lines = "".join(f"\n  {tag}: {why}" for tag, why in (obstacles | unranked).items())
        verdict = "is known to run" if unranked else "can run"
        raise PublisherError(f"No variant of {subject} {verdict} on this machine:{lines}")
    tag, *others = runnable
    variant = summaries[tag].variant
    runner = "OpenVINO" if variant.format == "openvino" else TARGETS[variant.target].provider
    why = f"{runner} works here"
    if others:
        stored = narrowest(weights_of(variant))
        kind = f"{variant.precision} with {stored.name} weights" if stored else variant.precision
        why += f", and {kind} for {variant.target} suits it better than {', '.join(others)}"
    if large := [other for other in others if _is_too_large(summaries[other], memory)]:
        why += f"; {', '.join(large)} may not fit this machine's memory"
    if obstacles:
        why += f"; {', '.join(obstacles)} cannot run here"
    if unranked:
        why += f"; only a newer publisher can judge {', '.join(unranked)}"
    return tag, f"{why}."


def best_for(target: str, summaries: Mapping[str, Summary], subject: object) -> tuple[str, str]:
    """As `best`, for another machine, of which only the target is known. Nothing here is asked or run."""
    known = {
        tag: summary
        for tag, summary in summaries.items()
        if not (version_obstacle(summary) or _obstacle_to_ranking(summary.variant))
    }
    for name in (target, "generic"):
        if tags := [tag for tag, summary in known.items() if summary.variant.target == name]:
            tag, *others = sorted(tags, key=lambda tag: (rank(known[tag]), tag))
            why = f"it is made for {target}" if name == target else f"no variant is made for {target}"
            return tag, f"{why}, and suits it better than {', '.join(others)}." if others else f"{why}."
    offered = ", ".join(f"{tag} ({summary.variant.target})" for tag, summary in summaries.items())
    raise PublisherError(
        f"{subject} has no variant for {target} that this version can judge. It has: {offered}."
    )


def _physical_memory() -> float:
    """In bytes. Without limit where the system does not say."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        return math.inf


def _is_too_large(summary: Summary, memory: float) -> int:
    """Its size if that is more than the memory, so that the smallest of such variants comes first. Else 0."""
    return summary.size if summary.size > memory else 0
