"""Builds the components of a variant, each with the record of its check and of what keeps it right."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from publisher import events, memos
from publisher.artifact.manifest import CheckResult, ComponentRecord
from publisher.builder.variant_build import VariantBuild, WrittenGraph
from publisher.cache import key_of
from publisher.checkpoint import SCHEDULER_FILE
from publisher.code_hashes import all_build_code
from publisher.errors import CheckError, Fault
from publisher.families.components import network_of
from publisher.precisions import LEAST_DECODER_PSNR, PRECISIONS
from publisher.quantization import layer_choice
from publisher.recipe.spec import EVERY_MODULE
from publisher.template import GraphSpec
from publisher.units import format_list
from publisher.weights.evaluation import require_tensors


@dataclass(frozen=True)
class BuiltComponent:
    """`safeguards` are sentences for the card on what the build did to keep the graph right."""

    graph: WrittenGraph
    check: CheckResult | None = None
    safeguards: list[str] = field(default_factory=list)

    @property
    def record(self) -> ComponentRecord:
        template = self.graph.template
        return ComponentRecord(
            precision=self.graph.spec.precision,
            weights=self.graph.spec.weights,
            inputs=template.inputs,
            outputs=template.outputs,
            fused=template.fused,
            safeguards=(*template.safeguards, *self.safeguards),
            check=self.check,
        )


def _listed(modules: tuple[str, ...]) -> str:
    return "all modules" if EVERY_MODULE in modules else format_list(modules, 6)


def _make(build: VariantBuild, specs: Sequence[GraphSpec]) -> list[BuiltComponent]:
    if build.check == "none":
        return [BuiltComponent(graph) for graph in build.write(specs)]
    # The checks' imports would be a tenth of an unchecked build.
    from publisher.builder.widening import write_checked

    graphs, verdict = write_checked(build, specs)
    sentences = []
    if verdict.widened:
        reason = f"activations {verdict.overflow}, too close to the end of fp16"
        sentences.append(f"Kept in fp32 because {reason}: {_listed(verdict.widened)}.")
        events.notice(f"{build.tag}: {specs[0].component}: {sentences[0]}")
    return [BuiltComponent(*pair, sentences) for pair in zip(graphs, verdict.results, strict=True)]


def _make_quantized(build: VariantBuild, specs: Sequence[GraphSpec]) -> list[BuiltComponent]:
    references = [build.references(spec) for spec in specs]
    prompts, component = build.calibration_prompts or layer_choice.DEFAULT_PROMPTS, specs[0].component

    def measure() -> layer_choice.Calibration:
        from publisher.quantization.calibration import calibrate

        require_tensors(*build.plan(specs[0]), network_of(component))
        with events.step(f"Calibrating {component}"):
            return calibrate(references, prompts)

    scheduler, sampling = (
        build.checkpoint.files.get(SCHEDULER_FILE, b"").hex(),
        build.checkpoint.sampling.given(),
    )
    key = key_of(
        "calibration", [each.key for each in references], specs[0].target, prompts, scheduler, sampling
    )
    calibration = memos.memoized("references", key, layer_choice.Calibration, measure, build.is_stale)
    for budget in layer_choice.ERROR_BUDGETS:
        chosen, sentences = zip(
            *(layer_choice.quantized(spec, calibration, budget) for spec in specs), strict=True
        )
        try:
            return [replace(each, safeguards=[sentences[0]]) for each in _make(build, chosen)]
        except Fault:
            raise
        except CheckError as error:
            failure = error
            events.notice(f"{build.tag}: with int8 layers chosen for an error of {budget}, {error}")
    raise failure


def _make_in_blocks(build: VariantBuild, specs: Sequence[GraphSpec]) -> list[BuiltComponent]:
    from publisher.graph.block_templates import block_layers, form_of
    from publisher.quantization import block_choice

    first, form = specs[0], form_of(specs[0])
    template, tensors = build.plan(first.in_floats())
    require_tensors(template, tensors, network_of(first.component))

    def errors_of(names: list[str]) -> block_choice.LayerErrors:
        def measure() -> block_choice.LayerErrors:
            with events.step(f"Measuring the layers of {first.component}"):
                return block_choice.measure(names, tensors, form)

        inputs = (build.network(first).fingerprint, names, repr(form), all_build_code())
        key = key_of("rounding errors", *inputs)
        return memos.memoized("references", key, block_choice.LayerErrors, measure, build.is_stale)

    bits, sentences = block_choice.choose_bits(first, block_layers(template), errors_of)
    try:
        made = _make(build, [spec.model_copy(update={"block_bits": bits}) for spec in specs])
    except Fault:
        raise
    except CheckError as error:
        if not first.rounds_activations:
            raise
        events.notice(f"{build.tag}: with activations in 8 bits, {error} They are now left as they are.")
        exact = [spec.model_copy(update={"rounds_activations": False}) for spec in specs]
        return _make_in_blocks(build, exact)
    return [replace(each, safeguards=sentences + each.safeguards) for each in made]


def make_components(build: VariantBuild, specs: Sequence[GraphSpec]) -> dict[str, BuiltComponent]:
    """Build graphs that share their weights, and give them by component."""
    first = specs[0]
    make = _make_quantized if PRECISIONS[first.precision].is_calibrated else _make
    made = (_make_in_blocks if first.weights else make)(build, specs)
    kept = [f"Kept in fp32 by the recipe: {_listed(first.keep_fp32)}."] if first.keep_fp32 else []
    return {each.graph.spec.component: replace(each, safeguards=kept + each.safeguards) for each in made}


def make_narrow_decoder(build: VariantBuild, spec: GraphSpec) -> dict[str, BuiltComponent] | None:
    """As `make_components`, or None if the decoder's pictures would be visibly other than the source's."""
    try:
        made = make_components(build, [spec])
    except Fault:
        raise
    except CheckError:
        return None
    check = made[spec.component].check
    return made if check and (check.psnr or 0) >= LEAST_DECODER_PSNR else None
