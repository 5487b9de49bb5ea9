"""What the components of one variant have in common, and the writing of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from publisher import events, memos
from publisher.artifact.manifest import FileEntry
from publisher.build_key import BUILD_CODE, GRAPH_CODE, code_hash, tool_versions
from publisher.builder.openvino_ir import IR_FILES, convert
from publisher.builder.store import ComponentFiles, ComponentStore
from publisher.cache import Staleness, key_of
from publisher.checkpoint import Checkpoint, Network, StoredTensor
from publisher.checks.references import References
from publisher.checks.torch_references import TorchReferences
from publisher.families.components import NETWORK_OF
from publisher.recipe.spec import CheckLevel
from publisher.template import GraphSpec, Template
from publisher.weights.evaluation import require_tensors
from publisher.weights.writer import write_model

if TYPE_CHECKING:
    from publisher.runtime.models import Model


@dataclass(frozen=True)
class WrittenGraph:
    template: Template
    tensors: Mapping[str, StoredTensor]
    stored: ComponentFiles


def template_of(spec: GraphSpec, is_stale: Staleness) -> Template:
    def trace() -> Template:
        with events.step(f"Tracing {spec.component}"):
            from publisher.graph.export import export

            return export(spec)

    key = key_of(spec.model_dump(mode="json"), tool_versions(), code_hash(*GRAPH_CODE))
    return memos.memoized("templates", key, Template, trace, is_stale)


@dataclass(frozen=True)
class VariantBuild:
    tag: str
    checkpoint: Checkpoint
    store: ComponentStore
    shard_size: int
    as_openvino: bool
    check: CheckLevel
    is_stale: Staleness
    calibration_prompts: tuple[str, ...] = ()
    # Whether `plan` gives a graph for any size that it is asked for.
    can_resize: ClassVar[bool] = True

    def plan(self, spec: GraphSpec) -> tuple[Template, Mapping[str, StoredTensor]]:
        """The graph and the tensors that fill it."""
        return template_of(spec, self.is_stale), self._network(spec).tensors

    def references(self, spec: GraphSpec) -> References:
        # Calibrated ranges can prove too narrow at the size that people use.
        level = "full" if spec.precision == "int8" else self.check
        return TorchReferences(self.checkpoint, spec, self.plan(spec)[0], level, self.is_stale)

    def source_is_rounded(self, spec: GraphSpec) -> bool:
        """Whether the reference itself computes in less than fp32."""
        return False

    def source_networks(self, model: "Model") -> dict[str, Any]:
        """The source's networks, as modules for diffusers' pipeline.

        `model` is the variant that was built of them.
        """
        from publisher.checks.torch_runs import streamed_module

        return {
            name: streamed_module(each)
            for name, each in self.checkpoint.networks.items()
            if name != "safety_checker"
        }

    def _network(self, spec: GraphSpec) -> Network:
        return self.checkpoint.networks[NETWORK_OF[spec.component]]

    def key(self, spec: GraphSpec, *more: object) -> str:
        inputs = (spec.model_dump(mode="json"), self._network(spec).fingerprint, self.shard_size)
        tools = tool_versions("openvino") if self.as_openvino else tool_versions()
        return key_of(*inputs, tools, code_hash(*BUILD_CODE), *more)

    def write(self, spec: GraphSpec) -> WrittenGraph:
        template, tensors = self.plan(spec)
        label = f"{self.tag}: {spec.component}"

        def write(folder: Path) -> dict[str, FileEntry]:
            files = write_model(
                template.model, template.weights, tensors, folder, self.shard_size, f"Building {label}"
            )
            return files | convert(folder, f"Converting {label}") if self.as_openvino else files

        require_tensors(template, tensors, NETWORK_OF[spec.component])
        stored = self.store.stored(spec.component, self.key(spec), write, rebuild=self.is_stale.rebuild)
        # The ONNX graph stays beside the IR for the checks, and is not shipped.
        shipped = {
            name: entry for name, entry in stored.files.items() if (name in IR_FILES) == self.as_openvino
        }
        return WrittenGraph(template, tensors, ComponentFiles(stored.folder, shipped))
