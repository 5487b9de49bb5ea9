"""What an exported pipeline's own graphs give for each probe, as onnxruntime itself reads them."""

from dataclasses import replace

import numpy as np

from publisher import events
from publisher.arrays import Array
from publisher.builder.exports.original_graph import OriginalGraph, UnrunnableSize
from publisher.checks.cases import Case
from publisher.checks.references import References
from publisher.errors import CheckError
from publisher.families.components import role_of
from publisher.networks.probes import Probe, noise_latents
from publisher.recipe.spec import CheckLevel
from publisher.sources.formats.onnx_pipeline import OnnxCheckpoint
from publisher.targets.providers import TARGETS
from publisher.template import GraphSpec, Template


class OriginalReferences(References):
    """The cases of a repacked graph. Sizes at which the original itself fails are left out."""

    def __init__(
        self, export: OnnxCheckpoint, spec: GraphSpec, template: Template, level: CheckLevel
    ) -> None:
        super().__init__(export, spec, template, level)
        self._graphs = export.graphs
        self._original: tuple[str, OriginalGraph] | None = None
        self._known: dict[tuple[str, Probe], Case] = {}
        self._cases: list[Case] = []

    def cases(self) -> list[Case]:
        if self._cases:
            return self._cases
        failure, first = None, self.probes[0]
        # Old exporters froze the batch, the prompt's length, or the branch for multiples of 64 pixels.
        plain = replace(first, batch=1, height=first.height and 16, width=first.width and 16)
        for probe in (*self.probes, plain):
            if probe is plain and len(self._cases) == len(self.probes):
                break
            try:
                self._cases.append(self.case(self.spec.component, probe))
            except UnrunnableSize as error:
                failure = error
        self._original = None
        if not self._cases:
            raise CheckError(f"{self._graphs[self.spec.component].label} does not run as it is: {failure}")
        return self._cases

    def first_case(self) -> Case:
        return self.cases()[0]

    def case(self, component: str, probe: Probe) -> Case:
        if (component, probe) not in self._known:
            inputs = self.inputs(component, probe)
            if role_of(component) == "denoiser" and isinstance(
                steps := next(port for port in self.template.inputs if port.name == "timestep").shape[0], int
            ):
                inputs["timestep"] = np.resize(inputs["timestep"], steps)
            with events.step(f"Running the original {component} ({probe})"):
                self._known[component, probe] = Case(str(probe), inputs, self._opened(component)(inputs))
        return self._known[component, probe]

    def _opened(self, component: str) -> OriginalGraph:
        """Open the component's graph in place of the last, so that one graph's weights are in memory."""
        if self._original is None or self._original[0] != component:
            self._original = None
            self._original = (
                component,
                OriginalGraph(component, self._graphs[component], TARGETS[self.spec.target]),
            )
        return self._original[1]

    def latents(self, probe: Probe) -> Array:
        """The encoder's latents, or noise where it cannot run at this size."""
        try:
            return super().latents(probe)
        except UnrunnableSize:
            return noise_latents(self.settings(self.components("encoder")[0]), probe)
