"""A variant that is built and not yet in a folder, as a model that `generate` can draw with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from publisher.artifact.bundle import Bundle
from publisher.artifact.disk import written_out
from publisher.artifact.manifest import Port
from publisher.artifact.summary import STAND_IN
from publisher.checks import gate
from publisher.checks.openvino_slices import OpenVinoLayers
from publisher.checks.replay import Recording, ReplayedGraph
from publisher.checks.runs import EmulatedGraph, unoptimized_graph
from publisher.runtime.graphs import Graph
from publisher.runtime.models import Model
from publisher.runtime.openvino_graphs import read_ir
from publisher.runtime.sessions import CPU_PROVIDER
from publisher.runtime.timesteps import ir_with_fractions, onnx_with_fractions
from publisher.targets.providers import TARGETS


@dataclass(frozen=True)
class BuiltModel(Model):
    """Its graphs run on their provider if that is here, and otherwise as the checks emulate them.

    `brief` is for a few steps. A CPU then runs the graphs in slices, which each step opens again, and its
    provider is spared the seconds of optimizing. Emulation is always in slices.
    """

    graph_files: Mapping[str, Path] = field(default_factory=dict)
    brief: bool = False

    @property
    def is_native(self) -> bool:
        return gate.runs_natively(TARGETS[self.manifest.variant.target], self.is_ir)

    @property
    def ran_on(self) -> str:
        if self.is_ir:
            return "OpenVINO CPU"
        return TARGETS[self.manifest.variant.target].provider if self.is_native else STAND_IN

    def graph_file(self, name: str) -> Path:
        return self.graph_files[name]

    def open_graph(self, name: str, traces: Path | None) -> Graph:
        path, target = self.graph_file(name), TARGETS[self.manifest.variant.target]
        if self.brief and self.is_ir:
            types = {port.name: np.dtype(port.dtype) for port in self.inputs_of(name)}
            return OpenVinoLayers(path).sliced(
                types, ir_with_fractions if self.adds_fractions(name) else read_ir
            )
        if self.is_native and not (self.brief and target.provider == CPU_PROVIDER):
            return super().open_graph(name, traces)
        changed = onnx_with_fractions(path) if self.adds_fractions(name) else None
        if self.is_native:
            return unoptimized_graph(path, changed)
        return EmulatedGraph(path, measuring=False, changed=changed)


@dataclass(frozen=True)
class ReplayedModel(Model):
    """Its small files are the variant's, and its graphs answer from a recording."""

    recording: Recording = field(default_factory=dict)

    def inputs_of(self, name: str) -> Sequence[Port]:
        # Variants with fixed shapes and without share a recording, which has no padding to a fixed length.
        ports = unrounded_ports(super().inputs_of(name))
        return [port.model_copy(update={"shape": ("any",) * len(port.shape)}) for port in ports]

    def open_graph(self, name: str, traces: Path | None) -> Graph:
        return ReplayedGraph(name, self.recording.get(name, []))


def unrounded_ports(ports: Sequence[Port]) -> list[Port]:
    """The same inputs in fp32, for any batch."""
    return [
        Port(
            name=port.name,
            dtype="int64" if port.dtype.startswith("int") and port.name != "timestep" else "float32",
            shape=("rows", *port.shape[1:]),
        )
        for port in ports
    ]


@contextmanager
def built_model(bundle: Bundle, *, brief: bool) -> Iterator[BuiltModel]:
    manifest = bundle.manifest
    files = {name: bundle.contents[f"{name}/{manifest.variant.graph_file}"] for name in manifest.components}
    with written_out(bundle.contents) as folder:
        yield BuiltModel(
            folder,
            manifest,
            tuple(manifest.components),
            f"{manifest.name}:{manifest.tag}",
            "CPU" if manifest.variant.format == "openvino" else None,
            {name: file for name, file in files.items() if isinstance(file, Path)},
            brief,
        )
