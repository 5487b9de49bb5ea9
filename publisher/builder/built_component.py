"""One component of one variant, with the record of its check and of what keeps it right."""

from dataclasses import dataclass
from typing import Any

from publisher import events, memos
from publisher.artifact.manifest import CheckResult, ComponentRecord
from publisher.builder.store import ComponentFiles
from publisher.builder.variant_build import VariantBuild, WrittenGraph
from publisher.cache import key_of
from publisher.checkpoint import SCHEDULER_FILE
from publisher.errors import CheckError, Fault
from publisher.families.components import NETWORK_OF
from publisher.quantization import layer_choice
from publisher.template import EVERY_MODULE, GraphSpec
from publisher.units import format_list
from publisher.weights.evaluation import require_tensors


@dataclass(frozen=True)
class BuiltComponent:
    record: ComponentRecord
    stored: ComponentFiles
    config: dict[str, Any]
    minimum_onnxruntime: str | None


# The files, their check, and sentences for the card on what was done to keep them right.
_Made = tuple[WrittenGraph, CheckResult | None, list[str]]


def _listed(modules: tuple[str, ...]) -> str:
    return "all modules" if EVERY_MODULE in modules else format_list(modules, 6)


def _make(job: VariantBuild, spec: GraphSpec) -> _Made:
    if job.check == "none":
        return job.write(spec), None, []
    # The checks' imports would be a tenth of an unchecked build.
    from publisher.builder.widening import write_checked

    written, verdict = write_checked(job, spec)
    if not verdict.widened:
        return written, verdict.result, []
    reason = f"activations {verdict.overflow}, too close to the end of fp16"
    sentence = f"Kept in fp32 because {reason}: {_listed(verdict.widened)}."
    events.notice(f"{job.tag}: {spec.component}: {sentence}")
    return written, verdict.result, [sentence]


def _make_quantized(job: VariantBuild, spec: GraphSpec) -> _Made:
    references, prompts = job.references(spec), job.calibration_prompts or layer_choice.DEFAULT_PROMPTS

    def measure() -> layer_choice.Calibration:
        from publisher.quantization.calibration import calibrate

        template, tensors = job.plan(spec)
        require_tensors(template, tensors, NETWORK_OF[spec.component])
        with events.step(f"Calibrating {spec.component}"):
            return calibrate(job.checkpoint, spec, references, prompts)

    scheduler = job.checkpoint.files.get(SCHEDULER_FILE, b"").hex()
    key = key_of("calibration", references.key, prompts, scheduler, job.checkpoint.sampling.given())
    calibration = memos.memoized("references", key, layer_choice.Calibration, measure, job.is_stale)
    for budget in layer_choice.ERROR_BUDGETS:
        chosen, sentence = layer_choice.quantized(spec, calibration, budget)
        try:
            written, result, _ = _make(job, chosen)
            return written, result, [sentence]
        except Fault:
            raise
        except CheckError as error:
            failure = error
            events.notice(f"{job.tag}: with int8 layers chosen for an error of {budget}, {error}")
    raise failure


def make_component(job: VariantBuild, spec: GraphSpec) -> BuiltComponent:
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
    return BuiltComponent(
        record, written.stored, template.config, None if job.as_openvino else template.minimum_onnxruntime
    )
