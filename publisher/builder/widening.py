"""Writes graphs and checks them, moving modules to fp32 until fp16 has range enough."""

from collections.abc import Sequence
from dataclasses import replace

from publisher import events, memos
from publisher.artifact.manifest import CheckResult, FileEntry
from publisher.builder.variant_build import VariantBuild, WrittenGraph
from publisher.checks import gate
from publisher.checks.cases import Case
from publisher.checks.headroom import ShortOfHeadroom
from publisher.checks.lockstep import run_together
from publisher.checks.references import References
from publisher.checks.runs import runtime_identity
from publisher.checks.unrounded import Unrounded
from publisher.errors import CheckError
from publisher.precisions import WEIGHT_FORMATS, coarsest
from publisher.recipe.spec import EVERY_MODULE
from publisher.targets.block_forms import BLOCK_FORMS
from publisher.targets.providers import TARGETS
from publisher.template import Frozen, GraphSpec

# Each round widens the modules that overflowed; what they feed may overflow in the next.
WIDENING_ROUNDS = 4


class Verdict(Frozen):
    """A passed check of exactly `files`, with the modules that had to be widened for it and why.

    `files` and `results` have an entry for each graph.
    """

    files: list[dict[str, FileEntry]]
    results: list[CheckResult]
    widened: tuple[str, ...] = ()
    overflow: str = ""


def _unrounded(build: VariantBuild, written: WrittenGraph, references: References) -> Unrounded:
    """One case reaches every weight and node."""
    spec, any_size = written.spec, None
    if spec.size and build.can_resize:
        free = spec.model_copy(update={"size": None})
        any_size, references = build.plan(free)[0], build.references(free)
    case = None if build.source_is_rounded(spec) else references.first_case()
    return Unrounded(written.template, any_size, written.tensors, bool(spec.quantized), case)


def _with_blocks(
    build: VariantBuild, written: WrittenGraph, graph: gate.CheckedGraph, cases: list[Case]
) -> tuple[gate.CheckedGraph, list[Case]]:
    """The same, with torch's results for the weights that the graph's blocks stand for."""
    spec, unrounded = written.spec, graph.unrounded
    assert spec.weights and unrounded and unrounded.case
    given = [*cases, *([unrounded.case] if unrounded.any_size else [])]
    with events.step(f"Running {spec.component} in torch, with its rounded weights"):
        results = run_together(build.dequantized_network(written), spec.role, [case.inputs for case in given])
    rounded = [replace(case, expected=result) for case, result in zip(given, results, strict=True)]
    # IR says itself whether OpenVINO may round them.
    is_unasked = BLOCK_FORMS[spec.target].always_rounds_activations and not written.converted
    return replace(
        graph,
        unrounded=replace(unrounded, case=rounded[-1 if unrounded.any_size else 0]),
        loss=gate.Loss(WEIGHT_FORMATS[spec.weights], cases),
        rounds_activations=spec.rounds_activations or is_unasked,
    ), rounded[: len(cases)]


def _check(build: VariantBuild, written: WrittenGraph, references: References) -> CheckResult:
    spec, cases = written.spec, references.cases()
    # fp16 inputs and outputs round the results of a component that computes in fp32.
    precision = coarsest([spec.precision, spec.io_precision]).name
    unrounded = None if precision == "fp32" and not spec.weights else _unrounded(build, written, references)
    graph = gate.CheckedGraph(
        spec.component,
        written.model,
        TARGETS[spec.target],
        precision,
        unrounded,
        written.converted,
        references.free_size(),
    )
    if spec.weights:
        graph, cases = _with_blocks(build, written, graph, cases)
    with events.step(f"Checking {build.tag}: {spec.component}"):
        return gate.check(graph, cases)


def _widen(spec: GraphSpec, modules: tuple[str, ...]) -> GraphSpec:
    return spec.model_copy(update={"keep_fp32": spec.keep_fp32 + modules})


def write_checked(build: VariantBuild, specs: Sequence[GraphSpec]) -> tuple[list[WrittenGraph], Verdict]:
    """The specs share their weights, so a module that one of them needs in fp32 is widened in all."""
    references, target = [build.references(spec) for spec in specs], TARGETS[specs[0].target]
    runtime = runtime_identity(target, gate.runs_natively(target, build.as_openvino))
    key = build.key(specs, [each.key for each in references], runtime)
    known = None if build.is_stale(key) else memos.recall("references", key, Verdict)
    widened, overflow = (known.widened, known.overflow) if known else ((), "")
    for attempt in range(WIDENING_ROUNDS + 1):
        graphs = build.write([_widen(spec, widened) for spec in specs])
        files = [{name: entry for name, (_, entry) in graph.files.items()} for graph in graphs]
        if known and known.files == files:
            return graphs, known
        try:
            results = [_check(build, *pair) for pair in zip(graphs, references, strict=True)]
        except CheckError as error:
            build.store.remove(graphs[0].model.parent)
            if (
                not isinstance(error, ShortOfHeadroom)
                or specs[0].precision != "fp16"
                or EVERY_MODULE in widened
            ):
                raise
            last_resort = attempt == WIDENING_ROUNDS - 1 or "" in error.modules
            widened = (EVERY_MODULE,) if last_resort else tuple(dict.fromkeys(widened + error.modules))
            overflow = overflow or error.reach
        else:
            verdict = Verdict(files=files, results=results, widened=widened, overflow=overflow)
            return graphs, memos.remember("references", key, verdict)
    raise AssertionError("the last round widens every module")
