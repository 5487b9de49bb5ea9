"""What the components of one variant have in common, and the writing of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from publisher import events
from publisher.artifact.manifest import FileEntry
from publisher.build_key import BUILD_CODE, GRAPH_CODE, code_hash, tool_versions
from publisher.builder import memos
from publisher.builder.openvino_ir import IR_FILES, convert
from publisher.builder.store import Store, Stored
from publisher.cache import key_of
from publisher.checkpoint import Checkpoint, Network, StoredTensor
from publisher.checks.references import References
from publisher.checks.torch_references import TorchReferences
from publisher.families import NETWORK_OF
from publisher.recipe.spec import CheckLevel
from publisher.template import GraphSpec, Template
from publisher.weights.evaluation import require_tensors
from publisher.weights.writer import write_model


@dataclass(frozen=True)
class Written:
    template: Template
    stored: Stored


def template_of(spec: GraphSpec, *, fresh: bool = False) -> Template:
    def trace() -> Template:
        with events.step(f"Tracing {spec.component}"):
            from publisher.graph.export import export

            return export(spec)

    key = key_of(spec.model_dump(mode="json"), tool_versions(), code_hash(*GRAPH_CODE))
    return memos.memoized("templates", key, Template, trace, fresh=fresh)


@dataclass(frozen=True)
class Job:
    tag: str
    checkpoint: Checkpoint
    store: Store
    shard_size: int
    as_openvino: bool
    check: CheckLevel
    rebuild: bool
    calibration_prompts: tuple[str, ...] = ()

    def plan(self, spec: GraphSpec) -> tuple[Template, Mapping[str, StoredTensor]]:
        """The graph and the tensors that fill it."""
        return template_of(spec, fresh=self.rebuild), self._network(spec).tensors

    def references(self, spec: GraphSpec) -> References:
        # Calibrated ranges can prove too narrow at the size that people use.
        level = "full" if spec.precision == "int8" else self.check
        return TorchReferences(self.checkpoint, spec, template_of(spec), level)

    def _network(self, spec: GraphSpec) -> Network:
        return self.checkpoint.networks[NETWORK_OF[spec.component]]

    def key(self, spec: GraphSpec, *more: object) -> str:
        inputs = (spec.model_dump(mode="json"), self._network(spec).fingerprint, self.shard_size)
        tools = tool_versions("openvino") if self.as_openvino else tool_versions()
        return key_of(*inputs, tools, code_hash(*BUILD_CODE), *more)

    def write(self, spec: GraphSpec) -> Written:
        template, tensors = self.plan(spec)
        label = f"{self.tag}: {spec.component}"

        def write(folder: Path) -> dict[str, FileEntry]:
            files = write_model(
                template.model, template.weights, tensors, folder, self.shard_size, f"Building {label}"
            )
            return files | convert(folder, f"Converting {label}") if self.as_openvino else files

        require_tensors(template.weights, tensors, NETWORK_OF[spec.component])
        stored = self.store.stored(spec.component, self.key(spec), write, rebuild=self.rebuild)
        # The ONNX graph stays beside the IR for the checks, and is not shipped.
        shipped = {
            name: entry for name, entry in stored.files.items() if (name in IR_FILES) == self.as_openvino
        }
        return Written(template, Stored(stored.folder, shipped))
