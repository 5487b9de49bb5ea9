"""Holds a written component against its reference cases. What fails here is not published."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from publisher.arrays import Arrays
from publisher.artifact.manifest import CheckResult
from publisher.checks import headroom
from publisher.checks.cases import Case
from publisher.checks.runs import EmulatedGraph, converted_graph, native_graph
from publisher.checks.slices import RunError
from publisher.checks.unrounded import Unrounded, run_unrounded
from publisher.errors import CheckError, Fault
from publisher.inspection.reports import inspect_model
from publisher.precisions import PRECISIONS, WeightFormat, coarsest
from publisher.runtime.openvino_graphs import cpu_has_bf16, import_openvino
from publisher.runtime.sessions import (
    CPU_PROVIDER,
    ProviderError,
    import_onnxruntime,
    is_available,
)
from publisher.targets.target import Target


@dataclass(frozen=True)
class Loss:
    """For a graph with weights in blocks, whose cases are the source's with the same rounded weights.

    `cases` are the same with the source's own weights.
    """

    weights: WeightFormat
    cases: Sequence[Case]


@dataclass(frozen=True)
class CheckedGraph:
    """`name` is for messages. `converted` is the OpenVINO IR made from `model`, if that is what ships.

    `unrounded` is None in fp32, where the graph as it runs is held to the limit for faults.
    `rounds_activations` says that its products may count in 8 bits, whatever its precision.
    """

    name: str
    model: Path
    target: Target
    precision: str
    unrounded: Unrounded | None = None
    converted: Path | None = None
    free_size: headroom.FreeSize | None = None
    loss: Loss | None = None
    rounds_activations: bool = False


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The norm of the difference over the norm of what was expected, for the worst item of the batch."""
    actual, expected = (array.astype(np.float64).reshape(len(array), -1) for array in (actual, expected))
    scale = np.maximum(np.linalg.norm(expected, axis=1), 1e-12)
    return float((np.linalg.norm(actual - expected, axis=1) / scale).max())


def psnr(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Of pictures in [-1, 1]."""
    difference = np.clip(actual.astype(np.float64), -1, 1) - np.clip(expected, -1, 1)
    return 10 * math.log10(4 / max(float(np.mean(difference**2)), 1e-20))


@contextmanager
def _naming_failures(subject: CheckedGraph, labels: Sequence[str]) -> Iterator[None]:
    """Turn a failure to run one of the cases that have these labels into a failed check."""
    try:
        yield
    except RunError as error:
        raise CheckError(f"{subject.name} does not run at {labels[error.case]}: {error}") from error


def _run_emulated(subject: CheckedGraph, cases: Sequence[Case]) -> tuple[list[Arrays], dict[str, Any]]:
    """The results, and the fields of a CheckResult that give the range."""
    graph = EmulatedGraph(subject.model, cases[0].expected, target=subject.target)
    with _naming_failures(subject, [case.label for case in cases]):
        measured = graph.measure_all([case.inputs for case in cases])
    runs = [(case.inputs, peaks) for case, (_, peaks) in zip(cases, measured, strict=True)]
    peak = headroom.require_measured_headroom(subject.name, [peaks for _, peaks in runs])
    ranges: dict[str, Any] = {"peak_activation": None if peak is None else round(peak, 1)}

    def measure(inputs: Arrays) -> headroom.Peaks:
        with _naming_failures(subject, ["a larger size"]):
            graph(inputs)
        return graph.peaks

    if subject.free_size and peak is not None and math.isfinite(peak):
        projected = headroom.require_projected_headroom(subject.name, runs, subject.free_size, measure)
        ranges |= {"projected_activation": float(f"{projected:.2g}"), "projected_side": headroom.LARGEST_SIDE}
    return [outputs for outputs, _ in measured], ranges


def _error_with_fp16_sums(subject: CheckedGraph, cases: Sequence[Case]) -> float:
    """A sum of a thousand terms in fp16 is as coarse as one number in bf16, so it has that limit."""
    graph = EmulatedGraph(subject.model, cases[0].expected, measuring=False, fp16_sums=True)
    with _naming_failures(subject, [case.label for case in cases]):
        results = [outputs for outputs, _ in graph.measure_all([case.inputs for case in cases])]
    return float(f"{_compare(subject, cases, results, 'the CPU with sums in fp16', 'bf16'):.2g}")


def _unrounded_error(subject: CheckedGraph, source: Unrounded) -> float | None:
    """Also holds each stored weight against the source's."""
    try:
        outputs = run_unrounded(subject.model, subject.converted, source)
    except CheckError as error:
        raise Fault(f"{subject.name} failed its check: {error}") from error
    if source.case is None or outputs is None:
        return None
    try:
        return float(
            f"{_compare(subject, [source.case], [outputs], 'the CPU with nothing rounded', 'fp32'):.2g}"
        )
    except CheckError as error:
        raise Fault(str(error)) from error


def _run_natively(subject: CheckedGraph, cases: Sequence[Case]) -> list[Arrays]:
    if subject.converted:
        graph = converted_graph(subject.model, subject.converted)
    else:
        exact = subject.precision == "fp32"
        graph = native_graph(subject.model, subject.target, cases[0].expected, exact=exact)
    with _naming_failures(subject, [case.label for case in cases]):
        return graph.run_all([case.inputs for case in cases])


def _compare(
    subject: CheckedGraph, cases: Sequence[Case], results: Sequence[Arrays], where: str, precision: str
) -> float:
    tolerance, worst = PRECISIONS[precision].tolerance, 0.0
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
                allowed = f"{precision} allows {tolerance:.0e}"
                source = "the source with the same rounded weights" if subject.loss else "the source"
                problem = f"differs from {source} by {error:.2e}, where {allowed}"
            else:
                worst = max(worst, error)
                continue
            raise CheckError(f"{subject.name} failed its check on {where} at {case.label}: {name} {problem}.")
    return worst


def _measured_loss(name: str, loss: Loss, results: Sequence[Arrays]) -> dict[str, Any]:
    """The fields of a CheckResult that say what the rounded weights cost."""
    limit = loss.weights.loss_limit
    errors = [
        (relative_error(actual, case.expected[output]), output, case.label)
        for case, result in zip(loss.cases, results, strict=True)
        for output, actual in result.items()
    ]
    for error, output, label in errors:
        if not error <= limit:
            raise CheckError(
                f"{name} loses too much with {loss.weights.name} weights: at {label}, {output} differs "
                f"from the source by {error:.2f}, where the limit is {limit}. Give it wider `weights`."
            )
    return {"loss": float(f"{max(errors)[0]:.2g}"), "loss_limit": limit}


def runs_natively(target: Target, converted: bool) -> bool:
    return converted or is_available(target)


def require_static_fit(subject: CheckedGraph) -> None:
    report = inspect_model(subject.model, subject.target)
    if errors := [str(finding) for finding in report.findings if finding.level == "error"]:
        raise CheckError(f"{subject.name} would not run on {subject.target.name}: {' '.join(errors)}")


def check(subject: CheckedGraph, cases: Sequence[Case]) -> CheckResult:
    """fp16 is emulated even where the provider is at hand, because only that shows the range."""
    require_static_fit(subject)
    native = runs_natively(subject.target, subject.converted is not None)
    provider, runtime = CPU_PROVIDER, f"onnxruntime {import_onnxruntime().__version__}"
    unrounded, ranges = None, dict[str, Any]()
    held_to = coarsest([subject.precision, *["int8"] * subject.rounds_activations])
    try:
        if subject.unrounded:
            unrounded = _unrounded_error(subject, subject.unrounded)
        if PRECISIONS[subject.precision].arithmetic != "fp32" or not native:
            results, ranges = _run_emulated(subject, cases)
            error = _compare(subject, cases, results, "the CPU", held_to.name)
        if subject.precision == "fp16" and subject.target.fp16_sums:
            ranges["fp16_sums_error"] = _error_with_fp16_sums(subject, cases)
        if native:
            name = "OpenVINO CPU" if subject.converted else subject.target.provider
            own = _run_natively(subject, cases)
            own_error = _compare(subject, cases, own, name, held_to.name)
            # Such a CPU has just computed in fp32, so the emulation's figures are the ones to report.
            native = not (subject.converted and subject.precision == "bf16" and not cpu_has_bf16())
        if native:
            provider, results, error = name, own, own_error
            if subject.converted:
                runtime = f"openvino {import_openvino().__version__.partition('-')[0]}"
    except ProviderError as failure:
        raise CheckError(f"{subject.name} failed its check: {failure}") from failure
    pictures = [
        (result["sample"], case.expected["sample"])
        for case, result in zip(subject.loss.cases if subject.loss else cases, results, strict=True)
        if "sample" in result
    ]
    return CheckResult(
        provider=provider,
        native=native,
        runtime=runtime,
        cases=tuple(case.label for case in cases),
        relative_error=float(f"{error:.2g}"),
        tolerance=held_to.tolerance,
        unrounded_error=unrounded,
        psnr=round(min(psnr(*pair) for pair in pictures), 1) if pictures else None,
        **ranges,
        **(_measured_loss(subject.name, subject.loss, results) if subject.loss else {}),
    )
