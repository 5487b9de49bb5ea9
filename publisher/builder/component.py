"""One component of one variant: traced, written, checked, and made safe where fp16 is short of range."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from publisher import events
from publisher.artifact.manifest import CheckResult, ComponentRecord, FileEntry
from publisher.build_key import BUILD_CODE, GRAPH_CODE, code_hash, tool_versions
from publisher.builder import int8, memos, store
from publisher.builder.openvino_ir import IR_FILE, IR_FILES, convert
from publisher.cache import key_of
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint, Network, StoredTensor
from publisher.checks import gate
from publisher.checks.references import References
from publisher.errors import CheckError
from publisher.families import NETWORK_OF
from publisher.recipe.spec import CheckLevel
from publisher.runtime.sessions import import_onnxruntime
from publisher.targets import TARGETS
from publisher.template import MODEL_FILE, Frozen, GraphSpec, Template
from publisher.weights.evaluation import require_tensors
from publisher.weights.writer import write_model

# Each round widens the modules that overflowed; what they feed may overflow in the next.
WIDENING_ROUNDS = 4
EVERY_MODULE = "*"


@dataclass(frozen=True)
class Job:
    """What the components of one variant have in common."""

    tag: str
    checkpoint: Checkpoint
    shard_size: int
    as_openvino: bool
    check: CheckLevel
    rebuild: bool
    calibration_prompts: tuple[str, ...] = ()

    def plan(self, spec: GraphSpec) -> tuple[Template, Mapping[str, StoredTensor]]:
        """The graph and the tensors that fill it."""
        return template_of(spec, fresh=self.rebuild), _network(self, spec).tensors

    def references(self, spec: GraphSpec) -> References:
        # Calibrated ranges can prove too narrow at the size that people use.
        level = "full" if spec.precision == "int8" else self.check
        return References(self.checkpoint, spec, template_of(spec), level)


@dataclass(frozen=True)
class Component:
    record: ComponentRecord
    stored: store.Stored
    config: dict[str, Any]
    minimum_onnxruntime: str | None


class Verdict(Frozen):
    """A passed check of exactly `files`, with the modules that had to be widened for it and why."""

    files: dict[str, FileEntry]
    result: CheckResult
    widened: tuple[str, ...] = ()
    overflow: float = 0


@dataclass(frozen=True)
class _Written:
    template: Template
    stored: store.Stored


# The files, their check, and sentences for the card on what was done to keep them right.
_Made = tuple[_Written, CheckResult | None, list[str]]


def template_of(spec: GraphSpec, *, fresh: bool = False) -> Template:
    def trace() -> Template:
        with events.step(f"Tracing {spec.component}"):
            from publisher.graph.export import export

            return export(spec)

    key = key_of(spec.model_dump(mode="json"), tool_versions(), code_hash(*GRAPH_CODE))
    return memos.memoized("templates", key, Template, trace, fresh=fresh)


def _network(job: Job, spec: GraphSpec) -> Network:
    return job.checkpoint.networks[NETWORK_OF[spec.component]]


def _key(job: Job, spec: GraphSpec, *more: object) -> str:
    inputs = (spec.model_dump(mode="json"), _network(job, spec).fingerprint, job.shard_size)
    tools = tool_versions("openvino") if job.as_openvino else tool_versions()
    return key_of(*inputs, tools, code_hash(*BUILD_CODE), *more)


def _write(job: Job, spec: GraphSpec) -> _Written:
    template, tensors = job.plan(spec)
    label = f"{job.tag}: {spec.component}"

    def write(folder: Path) -> dict[str, FileEntry]:
        files = write_model(
            template.model, template.weights, tensors, folder, job.shard_size, f"Building {label}"
        )
        return files | convert(folder, f"Converting {label}") if job.as_openvino else files

    require_tensors(template.weights, tensors, NETWORK_OF[spec.component])
    stored = store.stored(_key(job, spec), write, rebuild=job.rebuild)
    # The ONNX graph stays beside the IR for the checks, and is not shipped.
    shipped = {name: entry for name, entry in stored.files.items() if (name in IR_FILES) == job.as_openvino}
    return _Written(template, store.Stored(stored.folder, shipped))


def _subject(job: Job, spec: GraphSpec, written: _Written) -> gate.Subject:
    converted = written.stored.folder / IR_FILE if job.as_openvino else None
    # fp16 inputs and outputs round the results of a component that computes in fp32.
    precision = "fp16" if spec.io_precision == "fp16" and spec.precision == "fp32" else spec.precision
    return gate.Subject(
        spec.component, written.stored.folder / MODEL_FILE, TARGETS[spec.target], precision, converted
    )


def _widen(spec: GraphSpec, modules: tuple[str, ...]) -> GraphSpec:
    return spec.model_copy(update={"keep_fp32": spec.keep_fp32 + modules})


def _write_checked(job: Job, spec: GraphSpec) -> tuple[_Written, Verdict]:
    references = job.references(spec)
    native = gate.runs_natively(TARGETS[spec.target], job.as_openvino)
    key = _key(job, spec, references.key, native, import_onnxruntime().__version__)
    known = None if job.rebuild else memos.recall("references", key, Verdict)
    widened, overflow = (known.widened, known.overflow) if known else ((), 0.0)
    for attempt in range(WIDENING_ROUNDS + 1):
        written = _write(job, _widen(spec, widened))
        if known and known.files == written.stored.files:
            return written, known
        try:
            cases = references.cases()
            with events.step(f"Checking {job.tag}: {spec.component}"):
                result = gate.check(_subject(job, spec, written), cases)
        except gate.ShortOfHeadroom as shortage:
            store.remove(written.stored.folder)
            if spec.precision != "fp16" or EVERY_MODULE in widened:
                raise
            last_resort = attempt == WIDENING_ROUNDS - 1 or "" in shortage.modules
            widened = (EVERY_MODULE,) if last_resort else tuple(dict.fromkeys(widened + shortage.modules))
            overflow = max(overflow, shortage.peak)
        except CheckError:
            store.remove(written.stored.folder)
            raise
        else:
            verdict = Verdict(files=written.stored.files, result=result, widened=widened, overflow=overflow)
            return written, memos.remember("references", key, verdict)
    raise AssertionError("the last round widens every module")


def _listed(modules: tuple[str, ...]) -> str:
    if EVERY_MODULE in modules:
        return "all modules"
    return ", ".join(modules[:6]) + (f" and {len(modules) - 6} more" if len(modules) > 6 else "")


def _make(job: Job, spec: GraphSpec) -> _Made:
    if job.check == "none":
        return _write(job, spec), None, []
    written, verdict = _write_checked(job, spec)
    if not verdict.widened:
        return written, verdict.result, []
    reason = f"activations reached {verdict.overflow:,.0f}, too close to the end of fp16"
    sentence = f"Kept in fp32 because {reason}: {_listed(verdict.widened)}."
    events.notice(f"{job.tag}: {spec.component}: {sentence}")
    return written, verdict.result, [sentence]


def _make_quantized(job: Job, spec: GraphSpec) -> _Made:
    references, prompts = job.references(spec), job.calibration_prompts or int8.DEFAULT_PROMPTS

    def measure() -> int8.Calibration:
        from publisher.builder.calibration import calibrate

        template, tensors = job.plan(spec)
        require_tensors(template.weights, tensors, NETWORK_OF[spec.component])
        with events.step(f"Calibrating {spec.component}"):
            return calibrate(job.checkpoint, spec, references, prompts)

    scheduler = job.checkpoint.files.get(SCHEDULER_FILE, b"").hex()
    key = key_of("calibration", references.key, prompts, scheduler)
    calibration = memos.memoized("references", key, int8.Calibration, measure, fresh=job.rebuild)
    for budget in int8.ERROR_BUDGETS:
        chosen, sentence = int8.quantized(spec, calibration, budget)
        try:
            written, result, _ = _make(job, chosen)
            return written, result, [sentence]
        except CheckError as error:
            failure = error
            events.notice(f"{job.tag}: with int8 layers chosen for an error of {budget}, {error}")
    raise failure


def make_component(job: Job, spec: GraphSpec) -> Component:
    written, result, safeguards = (_make_quantized if spec.precision == "int8" else _make)(job, spec)
    if spec.keep_fp32:
        safeguards.insert(0, f"Kept in fp32 by the recipe: {_listed(spec.keep_fp32)}.")
    template = written.template
    record = ComponentRecord(
        precision=spec.precision,
        inputs=template.inputs,
        outputs=template.outputs,
        fused=template.fused,
        safeguards=(*template.safeguards, *safeguards),
        check=result,
    )
    return Component(
        record, written.stored, template.config, None if job.as_openvino else template.minimum_onnxruntime
    )
