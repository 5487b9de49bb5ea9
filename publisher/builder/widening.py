"""Writes a component and checks it, moving modules to fp32 until fp16 has range enough."""

from publisher import events, memos
from publisher.artifact.manifest import CheckResult, FileEntry
from publisher.builder.openvino_ir import IR_FILE
from publisher.builder.variant_build import VariantBuild, WrittenGraph
from publisher.checks import gate
from publisher.checks.headroom import ShortOfHeadroom
from publisher.checks.references import References
from publisher.checks.runs import runtime_identity
from publisher.checks.unrounded import Unrounded
from publisher.errors import CheckError
from publisher.targets.providers import TARGETS
from publisher.template import EVERY_MODULE, MODEL_FILE, Frozen, GraphSpec

# Each round widens the modules that overflowed; what they feed may overflow in the next.
WIDENING_ROUNDS = 4


class Verdict(Frozen):
    """A passed check of exactly `files`, with the modules that had to be widened for it and why."""

    files: dict[str, FileEntry]
    result: CheckResult
    widened: tuple[str, ...] = ()
    overflow: str = ""


def _unrounded(
    job: VariantBuild, spec: GraphSpec, written: WrittenGraph, references: References
) -> Unrounded:
    """One case reaches every weight and node."""
    any_size = None
    if spec.size and job.can_resize:
        free = spec.model_copy(update={"size": None})
        any_size, references = job.plan(free)[0], job.references(free)
    case = None if job.source_is_rounded(spec) else references.first_case()
    return Unrounded(written.template, any_size, written.tensors, bool(spec.quantized), case)


def _subject(
    job: VariantBuild, spec: GraphSpec, written: WrittenGraph, references: References
) -> gate.CheckedGraph:
    # fp16 inputs and outputs round the results of a component that computes in fp32.
    precision = "fp16" if spec.io_precision == "fp16" and spec.precision == "fp32" else spec.precision
    return gate.CheckedGraph(
        spec.component,
        written.stored.folder / MODEL_FILE,
        TARGETS[spec.target],
        precision,
        None if precision == "fp32" else _unrounded(job, spec, written, references),
        written.stored.folder / IR_FILE if job.as_openvino else None,
        references.free_size(),
    )


def _widen(spec: GraphSpec, modules: tuple[str, ...]) -> GraphSpec:
    return spec.model_copy(update={"keep_fp32": spec.keep_fp32 + modules})


def write_checked(job: VariantBuild, spec: GraphSpec) -> tuple[WrittenGraph, Verdict]:
    references = job.references(spec)
    target = TARGETS[spec.target]
    runtime = runtime_identity(target, gate.runs_natively(target, job.as_openvino))
    key = job.key(spec, references.key, runtime)
    known = None if job.is_stale(key) else memos.recall("references", key, Verdict)
    widened, overflow = (known.widened, known.overflow) if known else ((), "")
    for attempt in range(WIDENING_ROUNDS + 1):
        written = job.write(_widen(spec, widened))
        if known and known.files == written.stored.files:
            return written, known
        try:
            cases, subject = references.cases(), _subject(job, _widen(spec, widened), written, references)
            with events.step(f"Checking {job.tag}: {spec.component}"):
                result = gate.check(subject, cases)
        except ShortOfHeadroom as shortage:
            job.store.remove(written.stored.folder)
            if spec.precision != "fp16" or EVERY_MODULE in widened:
                raise
            last_resort = attempt == WIDENING_ROUNDS - 1 or "" in shortage.modules
            widened = (EVERY_MODULE,) if last_resort else tuple(dict.fromkeys(widened + shortage.modules))
            overflow = overflow or shortage.reach
        except CheckError:
            job.store.remove(written.stored.folder)
            raise
        else:
            verdict = Verdict(files=written.stored.files, result=result, widened=widened, overflow=overflow)
            return written, memos.remember("references", key, verdict)
    raise AssertionError("the last round widens every module")
