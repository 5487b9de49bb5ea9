"""What the components of one variant have in common, and the writing of their files."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from publisher import events, memos
from publisher.artifact.manifest import FileEntry
from publisher.build_key import tool_versions
from publisher.builder.openvino_ir import IR_STEM, convert
from publisher.builder.store import ComponentStore
from publisher.cache import Staleness, key_of
from publisher.checkpoint import Checkpoint, Network, StoredTensor
from publisher.checks.references import References
from publisher.checks.torch_references import TorchReferences
from publisher.code_hashes import all_build_code, tracing_code
from publisher.families.components import network_of, role_of
from publisher.precisions import PRECISIONS
from publisher.recipe.spec import CheckLevel
from publisher.template import MODEL_FILE, GraphSpec, Template
from publisher.weights.evaluation import require_tensors
from publisher.weights.writer import write_graphs

if TYPE_CHECKING:
    from publisher.runtime.models import Model


@dataclass(frozen=True)
class WrittenGraph:
    """`model` is its ONNX file, and `converted` the OpenVINO IR that was made from that, if any.

    `files` are those that ship, by their names in the component's folder, each with where it is now.
    """

    spec: GraphSpec
    template: Template
    tensors: Mapping[str, StoredTensor]
    model: Path
    converted: Path | None
    files: dict[str, tuple[Path, FileEntry]]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch and tracing make many lasting objects, which Python would go over time and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def template_of(spec: GraphSpec, is_stale: Staleness) -> Template:
    def trace() -> Template:
        if spec.weights:
            from publisher.graph.block_templates import with_blocks

            return with_blocks(template_of(spec.in_floats(), is_stale), spec)
        with events.step(f"Tracing {spec.component}"), _collector_paused():
            from publisher.networks.templates import trace_template

            return trace_template(spec)

    # ControlNets of one architecture differ only in their names.
    key = key_of(spec.model_dump(mode="json", exclude={"component"}), tool_versions(), tracing_code())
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
        return template_of(spec, self.is_stale), self.network(spec).tensors

    def references(self, spec: GraphSpec) -> References:
        # Calibrated ranges can prove too narrow at the size that people use.
        level = "full" if PRECISIONS[spec.precision].is_calibrated else self.check
        return TorchReferences(self.checkpoint, spec, self.plan(spec)[0], level, self.is_stale)

    def source_is_rounded(self, spec: GraphSpec) -> bool:
        """Whether the reference itself computes in less than fp32."""
        return False

    def source_networks(self, model: "Model") -> dict[str, Any]:
        """The source's networks, as modules for diffusers' pipeline. `model` was built of them."""
        from publisher.checks.torch_runs import streamed_module

        networks = self.checkpoint.networks.items()
        return {name: streamed_module(each) for name, each in networks if role_of(name) != "safety_checker"}

    def network(self, spec: GraphSpec) -> Network:
        return self.checkpoint.networks[network_of(spec.component)]

    def dequantized_network(self, graph: WrittenGraph) -> Network:
        """The graph's network, with the weights that its blocks stand for."""
        from publisher.checks.stored_blocks import StoredBlocks

        network = self.network(graph.spec)
        rounded = StoredBlocks(graph.model, graph.template).dequantized_tensors(network.tensors)
        files = [entry.sha256 for _, entry in graph.files.values()]
        return replace(
            network, tensors={**network.tensors, **rounded}, fingerprint=key_of(network.fingerprint, files)
        )

    def dequantized(self, graphs: Iterable[WrittenGraph]) -> "VariantBuild":
        """The same build, of a source that has these graphs' rounded weights."""
        networks = {
            network_of(graph.spec.component): self.dequantized_network(graph)
            for graph in graphs
            if graph.spec.weights
        }
        if not networks:
            return self
        return replace(
            self, checkpoint=replace(self.checkpoint, networks=self.checkpoint.networks | networks)
        )

    def key(self, specs: Sequence[GraphSpec], *more: object) -> str:
        """A name for all that the files of these graphs depend on."""
        inputs = (
            [spec.model_dump(mode="json") for spec in specs],
            self.network(specs[0]).fingerprint,
            self.shard_size,
        )
        tools = tool_versions("openvino") if self.as_openvino else tool_versions()
        return key_of(*inputs, tools, all_build_code(), *more)

    def write(self, specs: Sequence[GraphSpec]) -> list[WrittenGraph]:
        """Write graphs that have the same weights to one folder, over one weights file."""
        plans = [self.plan(spec) for spec in specs]
        (first, tensors), component = plans[0], specs[0].component
        assert all(template.weights == first.weights for template, _ in plans)
        # The first has the names that it ships under, so that an artifact's folder can serve as its cache.
        prefixes = ["", *(f"{spec.role}." for spec in specs[1:])]

        def write(folder: Path) -> dict[str, FileEntry]:
            models = {
                prefix + MODEL_FILE: template.model
                for prefix, (template, _) in zip(prefixes, plans, strict=True)
            }
            label = f"{self.tag}: {component}"
            files = write_graphs(models, first.weights, tensors, folder, self.shard_size, f"Building {label}")
            for prefix in prefixes if self.as_openvino else ():
                files |= convert(
                    folder / (prefix + MODEL_FILE), folder / f"{prefix}{IR_STEM}.xml", f"Converting {label}"
                )
            return files

        require_tensors(first, tensors, network_of(component))
        stored = self.store.stored(component, self.key(specs), write, rebuild=self.is_stale.rebuild)

        def written(spec: GraphSpec, template: Template, prefix: str) -> WrittenGraph:
            folder = stored.folder
            # The ONNX graph stays beside the IR for the checks, and is not shipped.
            own = [f"{IR_STEM}.xml", f"{IR_STEM}.bin"] if self.as_openvino else [MODEL_FILE]
            names = {name: prefix + name for name in own}
            names |= {name: name for name in stored.files if name.endswith(".pb") and not self.as_openvino}
            files = {name: (folder / file, stored.files[file]) for name, file in names.items()}
            converted = files[own[0]][0] if self.as_openvino else None
            return WrittenGraph(spec, template, tensors, folder / (prefix + MODEL_FILE), converted, files)

        return list(map(written, specs, (template for template, _ in plans), prefixes))
