"""Holds a written component against its reference cases. What fails here is not published."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass

from publisher.artifact.manifest import CheckResult
from publisher.checks.emulation import FP16_MAX, PEAKS, emulate_fp16
from publisher.checks.inspection import inspect_model
from publisher.checks.probes import Arrays, Case
from publisher.errors import CheckError
from publisher.graph.emitter import dtype_of
from publisher.graph.expansions import expand
from publisher.recipe.spec import Precision
from publisher.runtime.graphs import OpenVinoGraph, import_openvino
from publisher.runtime.sessions import (
    CPU_PROVIDER,
    ProviderError,
    import_onnxruntime,
    is_available,
    open_session,
)
from publisher.targets import TARGETS, Target

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 2e-2, "int8": 6e-2}
# Other prompts and pictures will peak higher than the cases do.
HEADROOM = 4
ACTIVATION_LIMIT = FP16_MAX / HEADROOM


class ShortOfHeadroom(CheckError):
    """`modules` are those whose fp16 activations pass the limit."""

    def __init__(self, name: str, peak: float, modules: Sequence[str]) -> None:
        super().__init__(
            f"{name}: activations reach {peak:,.0f}, first in {modules[0] or 'the network itself'}. fp16 ends at "
            f"{FP16_MAX:,.0f} and is safe up to {ACTIVATION_LIMIT:,.0f}; pictures would come out black. "
            "Build this component in fp32."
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


def _load(subject: Subject, names: Collection[str]) -> tuple[ir.Model, bool]:
    """The graph, with any of `names` that lies inside it made an output, and whether there was one."""
    model = ir.load(subject.model)
    inner = [
        value
        for node in model.graph
        for value in node.outputs
        if value.name in names and not value.is_graph_output()
    ]
    model.graph.outputs.extend(inner)
    return model, bool(inner)


def _run_all(
    subject: Subject, model: ir.Model, run: Callable[[Arrays], Arrays], cases: Sequence[Case]
) -> list[Arrays]:
    types = {value.name: dtype_of(value).numpy() for value in model.graph.inputs}
    results = []
    for case in cases:
        try:
            results.append(run({name: array.astype(types[name]) for name, array in case.inputs.items()}))
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise CheckError(f"{subject.name} does not run at {case.label}: {error}") from error
    return results


def _session(
    subject: Subject, model: ir.Model | None, target: Target, *, optimized: bool
) -> Callable[[Arrays], Arrays]:
    """Of the file itself, or of `model`, a changed graph over the same external data."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_mem_pattern = False
    if target.provider == CPU_PROVIDER:
        # In the graph's own order and with no packed copies, the weights are in memory once.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source: Path | bytes = subject.model
    if model is not None:
        NameFixPass()(model)
        source = ir.to_proto(model).SerializeToString()
        folder = str(subject.model.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = open_session(
        source, target, options, target.exact_options if subject.precision == "fp32" else None
    )
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def _run_emulated(subject: Subject, cases: Sequence[Case]) -> tuple[list[Arrays], float | None]:
    model, _ = _load(subject, cases[0].expected)
    expand(model.graph, keep=["LayerNormalization"])
    modules = emulate_fp16(model.graph)
    # The optimizer would undo the rounding, and copy every weight.
    results = _run_all(subject, model, _session(subject, model, TARGETS["cpu"], optimized=False), cases)
    if not modules:
        return results, None
    peaks = np.max([result.pop(PEAKS) for result in results], axis=0)
    if over := [module for module, peak in zip(modules, peaks, strict=True) if peak > ACTIVATION_LIMIT]:
        raise ShortOfHeadroom(subject.name, float(np.nanmax(peaks)), list(dict.fromkeys(over)))
    return results, float(peaks.max())


def _run_natively(subject: Subject, cases: Sequence[Case]) -> list[Arrays]:
    model, changed = _load(subject, cases[0].expected)
    if subject.converted:
        return _run_all(subject, model, OpenVinoGraph(subject.converted, device="CPU"), cases)
    return _run_all(
        subject, model, _session(subject, model if changed else None, subject.target, optimized=True), cases
    )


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
                problem = f"differs from the source by {error:.1e}, where {subject.precision} allows {tolerance:.0e}"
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
