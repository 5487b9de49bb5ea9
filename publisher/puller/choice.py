"""Which variants can run on this machine, and which of them is best."""

import re
from collections.abc import Mapping
from importlib.util import find_spec

from publisher.artifact.manifest import Manifest
from publisher.artifact.summary import Summary
from publisher.errors import PublisherError
from publisher.runtime.sessions import CPU_PROVIDER, import_onnxruntime, obstacle
from publisher.targets.providers import TARGETS

# A CPU computes fp16 graphs in fp32 anyway, and int8 changes the picture, so it is never the first choice.
_CPU_PRECISIONS = ("fp32", "fp16", "int8")
_DEVICE_PRECISIONS = ("fp16", "fp32", "int8")


def obstacle_to(summary: Manifest | Summary) -> str | None:
    """Why the variant cannot run here, with what to install; None if it can."""
    if summary.variant.format == "openvino":
        return None if find_spec("openvino") else "It is OpenVINO IR: pip install openvino"
    target = TARGETS.get(summary.variant.target)
    if target is None:
        return f"This publisher does not know its target, {summary.variant.target!r}: upgrade publisher."
    if why := obstacle(target):
        return why
    installed, needed = import_onnxruntime().__version__, summary.minimum_onnxruntime
    if needed and _version(installed) < _version(needed):
        return (
            f"It needs onnxruntime {needed}, and this is {installed}: pip install --upgrade {target.package}"
        )
    return None


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]{1,9}", text)[:3]]


def best(summaries: Mapping[str, Summary], subject: object) -> tuple[str, str]:
    """The tag, and why it was chosen."""
    obstacles = {tag: obstacle_to(summary) for tag, summary in summaries.items()}
    runnable = sorted(
        (tag for tag in summaries if not obstacles[tag]), key=lambda tag: (_rank(summaries[tag]), tag)
    )
    if not runnable:
        lines = "".join(f"\n  {tag}: {why}" for tag, why in obstacles.items())
        raise PublisherError(f"No variant of {subject} can run on this machine:{lines}")
    tag, *others = runnable
    variant = summaries[tag].variant
    runner = "OpenVINO" if variant.format == "openvino" else TARGETS[variant.target].provider
    why = f"{runner} works here"
    if others:
        why += f", and {variant.precision} for {variant.target} suits it better than {', '.join(others)}"
    if unable := [name for name in summaries if obstacles[name]]:
        why += f"; {', '.join(unable)} cannot run here"
    return tag, f"{why}."


def _rank(summary: Summary) -> tuple[int, ...]:
    """ONNX before IR, a device before the CPU, any size before a fixed one, then the fitting precision."""
    variant = summary.variant
    if variant.format == "openvino":
        return (1, variant.size is not None, _DEVICE_PRECISIONS.index(variant.precision))
    on_cpu = TARGETS[variant.target].provider == CPU_PROVIDER
    return (
        0,
        on_cpu,
        variant.size is not None or variant.batch is not None,
        (_CPU_PRECISIONS if on_cpu else _DEVICE_PRECISIONS).index(variant.precision),
        list(TARGETS).index(variant.target),
        -variant.opset,
    )
