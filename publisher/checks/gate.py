"""Holds a written component against its reference cases. What fails here is not published."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from publisher.artifact.manifest import CheckResult
from publisher.checks.emulation import FP16_MAX
from publisher.checks.inspection import inspect_model
from publisher.checks.probes import Arrays, Case
from publisher.checks.runs import EmulatedGraph, converted_graph, native_graph
from publisher.errors import CheckError
from publisher.recipe.spec import Precision
from publisher.runtime.graphs import Graph, import_openvino
from publisher.runtime.sessions import (
    CPU_PROVIDER,
    ProviderError,
    import_onnxruntime,
    is_available,
)
from publisher.targets import Target

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 2e-2, "int8": 6e-2}
# Other prompts and pictures will peak higher than the cases do.
HEADROOM = 4
ACTIVATION_LIMIT = FP16_MAX / HEADROOM


class ShortOfHeadroom(CheckError):
    """`modules` are those whose fp16 activations pass the limit."""

    def __init__(self, name: str, peak: float, modules: Sequence[str]) -> None:
        super().__init__(
            f"{name}: activations reach {peak:,.0f}, first in {modules[0] or 'the network itself'}. "
            f"fp16 ends at {FP16_MAX:,.0f} and is safe up to {ACTIVATION_LIMIT:,.0f}; "
            "pictures would come out black. Build this component in fp32."
        )
        self.peak, self.modules = peak, tuple(modules)


@dataclass(frozen=True)
class Subject:
    """`name` is for messages. `converted` is the OpenVINO IR made from `model`, if that is what ships."""

    name: str
    model: Path
    target: Target
    precision: Precision
    converted: Path | None = None


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The norm of the difference over the norm of what was expected, for the worst item of the batch."""
    actual, expected = (array.astype(np.float64).reshape(len(array), -1) for array in (actual, expected))
    scale = np.maximum(np.linalg.norm(expected, axis=1), 1e-12)
    return float((np.linalg.norm(actual - expected, axis=1) / scale).max())


def psnr(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Of pictures in [-1, 1]."""
    difference = np.clip(actual.astype(np.float64), -1, 1) - np.clip(expected, -1, 1)
    return 10 * math.log10(4 / max(float(np.mean(difference**2)), 1e-20))


def _run_all(subject: Subject, graph: Graph, cases: Sequence[Case]) -> list[Arrays]:
    results = []
    for case in cases:
        try:
            results.append(graph(case.inputs))
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise CheckError(f"{subject.name} does not run at {case.label}: {error}") from error
    return results


def _run_emulated(subject: Subject, cases: Sequence[Case]) -> tuple[list[Arrays], float | None]:
    graph = EmulatedGraph(subject.model, cases[0].expected)
    results, highest = _run_all(subject, graph, cases), max(graph.peaks.values(), default=None)
    if over := [module for module, peak in graph.peaks.items() if peak > ACTIVATION_LIMIT]:
        raise ShortOfHeadroom(subject.name, highest or 0, over)
    return results, highest


def _run_natively(subject: Subject, cases: Sequence[Case]) -> list[Arrays]:
    if subject.converted:
        return _run_all(subject, converted_graph(subject.model, subject.converted), cases)
    graph = native_graph(subject.model, subject.target, cases[0].expected, exact=subject.precision == "fp32")
    return _run_all(subject, graph, cases)


def _compare(subject: Subject, cases: Sequence[Case], results: Sequence[Arrays], where: str) -> float:
    tolerance, worst = TOLERANCES[subject.precision], 0.0
    for case, result in zip(cases, results, strict=True):
        for name, actual in result.items():
            expected = case.expected[name]
            if actual.shape != expected.shape:
                problem = f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
            elif not np.isfinite(expected).all():
                problem = "is not finite in the source itself, whose weights are damaged"
            elif not np.isfinite(actual).all():
                problem = "is not finite"
            elif (error := relative_error(actual, expected)) > tolerance:
                allowed = f"{subject.precision} allows {tolerance:.0e}"
                problem = f"differs from the source by {error:.2e}, where {allowed}"
            else:
                worst = max(worst, error)
                continue
            raise CheckError(f"{subject.name} failed its check on {where} at {case.label}: {name} {problem}.")
    return worst


def runs_natively(target: Target, converted: bool) -> bool:
    return converted or is_available(target)


def require_static_fit(subject: Subject) -> None:
    report = inspect_model(subject.model, subject.target)
    if errors := [str(finding) for finding in report.findings if finding.level == "error"]:
        raise CheckError(f"{subject.name} would not run on {subject.target.name}: {' '.join(errors)}")


def check(subject: Subject, cases: Sequence[Case]) -> CheckResult:
    """fp16 is emulated even where the provider is at hand, because only that shows the range."""
    require_static_fit(subject)
    native = runs_natively(subject.target, subject.converted is not None)
    provider, runtime, peak = CPU_PROVIDER, f"onnxruntime {import_onnxruntime().__version__}", None
    try:
        if subject.precision == "fp16" or subject.converted or not native:
            results, peak = _run_emulated(subject, cases)
            error = _compare(subject, cases, results, "the CPU")
        if native:
            provider = subject.target.provider
            if subject.converted:
                provider, runtime = (
                    "OpenVINO CPU",
                    f"openvino {import_openvino().__version__.partition('-')[0]}",
                )
            results = _run_natively(subject, cases)
            error = _compare(subject, cases, results, provider)
    except ProviderError as failure:
        raise CheckError(f"{subject.name} failed its check: {failure}") from failure
    pictures = [
        (result["sample"], case.expected["sample"])
        for case, result in zip(cases, results, strict=True)
        if "sample" in result
    ]
    return CheckResult(
        provider=provider,
        native=native,
        runtime=runtime,
        cases=tuple(case.label for case in cases),
        relative_error=float(f"{error:.2g}"),
        tolerance=TOLERANCES[subject.precision],
        peak_activation=None if peak is None else round(peak, 1),
        psnr=round(min(psnr(*pair) for pair in pictures), 1) if pictures else None,
    )
